"""Only a conclusion or a finding decides a status or a doubt, and whatever the probe reports has its words."""

import ast
import re

import pytest
from command_line import ROOT

from alloclab.trials.findings import KINDS
from alloclab.trials.findings.refusals import REFUSALS

FOLDERS = ("allocators", "devices", "experiments", "probe", "runtime", "tools", "traces", "trials")
DECIDERS = (ROOT / "trials/conclusion", ROOT / "trials/findings")
KEYS = {"status", "doubts", "doubt_codes", "findings"}
RECORDS = {"Conclusion", "Remark", "Result"}


def decisions(source):
    """Where it stores under one of the keys something other than a copy of what a conclusion said."""

    def is_a_copy(value):
        parts = list(ast.walk(value))
        has_words = any(isinstance(part, ast.Constant) and part.value for part in parts)
        return any(getattr(part, "attr", None) in KEYS for part in parts) and not has_words

    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Subscript(slice=ast.Constant(key), ctx=ast.Store() | ast.Del()) if key in KEYS:
                yield node.lineno
            case ast.Call(ast.Attribute(ast.Subscript(slice=ast.Constant(key)), "append" | "extend")) if key in KEYS:
                yield node.lineno
            case ast.Call(ast.Attribute(attr="setdefault" | "pop"), [ast.Constant(key), *_]) if key in KEYS:
                yield node.lineno
            case ast.Call(ast.Name(name)) if name in RECORDS:
                yield node.lineno
            case ast.Dict(keys, values):
                pairs = zip(keys, values, strict=True)
                yield from (v.lineno for k, v in pairs if getattr(k, "value", None) in KEYS and not is_a_copy(v))
            case ast.keyword("status" | "doubts" | "doubt_codes" | "remarks", value) if not is_a_copy(value):
                yield node.lineno


@pytest.mark.parametrize(
    "source",
    [
        'result["status"] = "ok"',
        'result | {"status": "failed"}',
        'result.update(status="ok")',
        'result["doubts"].append("x")',
        'result.setdefault("doubts", []).append("x")',
        'result.pop("doubts")',
        'Conclusion("ok", {})',
        "replace(conclusion, remarks=())",
        '{"doubts": [*conclusion.doubts, "one more"]}',
    ],
)
def test_the_check_sees_each_way_to_decide(source):
    assert list(decisions(source)) and not list(decisions('{"doubts": conclusion.doubts}'))


def test_nothing_else_sets_a_status_or_a_doubt():
    paths = [path for name in FOLDERS for path in (ROOT / name).rglob("*.py") if path.parent not in DECIDERS]
    assert len(paths) > 200
    assert [f"{path.relative_to(ROOT)}:{line}" for path in paths for line in decisions(path.read_text())] == []


def test_every_record_and_refusal_of_the_probe_has_its_words():
    source = "".join(path.read_text() for path in (ROOT / "probe").rglob("*.py"))
    found, refused = (set(re.findall(rf'\b{call}\(\s*"(\w+)"', source)) for call in ("(?:found|end_early)", "_?refuse"))
    assert len(found) > 30 and len(refused) > 15
    assert found - {kind.reads for kind in KINDS.values()} == set()
    assert refused - set(REFUSALS) == set()

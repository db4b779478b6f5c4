"""Only a conclusion or a finding decides a status or a doubt, and whatever the probe reports has its words."""

import ast
import dataclasses
import inspect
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


def reports(*callers):
    """Each call in the probe that names a code, with the names of its data."""
    for path in (ROOT / "probe").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            match node:
                case ast.Call(function, [ast.Constant(str(code))], keywords):
                    if ast.unparse(function).rpartition(".")[2] in callers:
                        yield code, [keyword.arg for keyword in keywords]


def test_whatever_the_probe_finds_has_a_finding_that_takes_its_data():
    found = list(reports("found", "end_early", "_note"))
    assert len(found) > 40
    for code, data in found:
        readers = [kind for kind in KINDS.values() if kind.reads == code]
        assert readers, code
        for kind in readers if None not in data else ():
            parameters = inspect.signature(kind.read).parameters
            if "data" in parameters:  # it passes them on to its fields
                fields = {field.name for field in dataclasses.fields(kind)} - {"on_rank", "spare_bytes"}
                assert set(data) == fields, code
            else:
                assert set(data) == parameters.keys() - {"room"}, code


def test_every_refusal_of_the_probe_has_its_words():
    refused = dict(reports("refuse", "_refuse", "Refusal"))
    assert len(refused) > 15
    for code, data in refused.items():
        assert None in data or set(re.findall(r"{(\w+)", REFUSALS[code])) <= set(data), code


def test_every_finding_has_its_own_entry_for_the_manual():
    assert [name for name, kind in KINDS.items() if not kind.__doc__.endswith(".")] == []

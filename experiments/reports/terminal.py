"""What the terminal says about a result. Every string from a user or a model is printed as plain text."""

from __future__ import annotations

import os
import re
import shlex
import sys
import textwrap

from rich.console import Console
from rich.text import Text

from ...devices.units import GIB, format_bytes
from ...trials.conclusion import Conclusion
from ...trials.records.figures import has_context
from ...trials.records.result import Figures, Result, Vllm
from ..cures.rows import Rows, cure_rows, idle_lever_rows, lever_rows
from .measures import is_lossy, least_budget_of, peak_words, resident_kv_words, times_with_source
from .terminal_oom import diagnosis_rows, holder_lines, kinds_line
from .terminal_speed import speed_rows

_SEEN = {"largest_batch": "the largest batch", "evaluation": "an evaluation", "save": "a save", "end": "the job's end"}
_PHASES = {"script": "start-up or step 1", "evaluation": "an evaluation", "saving": "a save"}
_KINDS = {"cuda": "real GPU", "virtual": "virtual GPU", "cpu": "CPU"}
_INDENT, _NARROWEST = " " * 13, 30
_LEFT_WHOLE = ("", "result", "results", "report", "view", "table", "log", "MLflow")
_HOLDERS, _HOLDER_INDENT = ("live", "lines"), 20  # rows with a source line on each line, after its size and count
VERSION_NAMES = {"python": "Python", "torch": "torch", "cuda": "CUDA"}
_LINES_SHOWN = 3
_LARGE_HOST_BYTES = 4 * GIB
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_ESCAPE_CODE = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(\x07|\x1b\\))")


def program() -> str:
    return f"python {shlex.quote(sys.argv[0])}" if sys.argv[0].endswith("run.py") else "alloclab"


def printable(text: str) -> str:
    """Without the colours that a job meant for a terminal, and with a mark for any other control character."""
    return _UNPRINTABLE.sub("?", _ESCAPE_CODE.sub("", text))


def say(*parts: str | tuple[str, str], stderr: bool = False) -> None:
    """Each part is text, or text and a style."""
    text = Text.assemble(*parts)
    text.plain = _UNPRINTABLE.sub("?", text.plain)
    Console(stderr=stderr, soft_wrap=True, highlight=False, force_jupyter=False).print(text)


def wrapped(text: str, indent: int = 0) -> str:
    """Broken at spaces to the terminal's width, with the lines after the first indented. A pipe gets it whole."""
    console = Console(force_jupyter=False)
    if not (console.is_terminal or "COLUMNS" in os.environ):
        return text
    width, hanging = max(console.width, indent + _NARROWEST), " " * indent
    return textwrap.fill(text, width, subsequent_indent=hanging, break_long_words=False, break_on_hyphens=False)


def row(label: str, text: str) -> None:
    """Sentences and source lines are wrapped to the terminal. Tables, paths and lines to paste are left whole."""
    head = f"  {label:<10} "
    first, *rest = printable(text).split("\n")
    lines = [head + first, *(_INDENT + line for line in rest)]
    if label in _HOLDERS:
        lines = [wrapped(line, len(_INDENT) + _HOLDER_INDENT) for line in lines]
    elif label not in _LEFT_WHOLE and not rest:
        lines = [wrapped(lines[0], len(_INDENT))]
    say((head, "dim"), "\n".join(lines)[len(head) :])


def colour_of(conclusion: Conclusion) -> str:
    if conclusion.fits and not conclusion.doubts:
        return "green"
    return "red" if conclusion.status in ("oom", "failed") else "yellow"


def print_line(name: str, result: Result) -> None:
    """For a trial of a sweep."""
    conclusion = Conclusion.of(result)
    detail = conclusion.reason.partition("\n")[0]
    if conclusion.is_decided:
        live = (peak := peak_words(result)) and f"live {peak}"
        need = "need" in result and f"need {result['need']:.3f}"
        times = times_with_source(result)
        parts = result.get("oom", {}).get("verdict"), is_lossy(result) and "lossy", live, need, times
        detail = ", ".join(part for part in parts if part)
    elif "peak_live_bytes" in result:
        detail += f"; {_memory(result)}"
    status = conclusion.short_headline
    head, detail = wrapped(f"{status:<4} {name}", 5), printable(detail)
    needs_own_line = "\n" in wrapped(f"{head}  {detail}")
    detail = "\n" + wrapped(f"     {detail}", 5) if needs_own_line else f"  {detail}"
    say((status, colour_of(conclusion)), head[len(status) :], (detail, "dim"))
    for doubt in conclusion.doubts if conclusion.open_doubts else ():
        row("doubt", doubt)
    for label, text in idle_lever_rows(result) + remedy_rows(result.get("remedy")):
        row(label, text)
    if inexact := result.get("inexact"):
        row("inexact", inexact[0] + (f" (and {len(inexact) - 1} more)" if len(inexact) > 1 else ""))


def device_of(result: Figures) -> str:
    text = "CPU" if result["device_kind"] == "cpu" else f"{result['device']} ({_KINDS[result['device_kind']]})"
    if result["device_kind"] == "virtual":
        text += ", real numbers" if result.get("real_numbers") else ", shapes only"
    return text + (f", {format_bytes(result['device_bytes'])}" if "device_bytes" in result else "")


def print_summary(name: str, result: Result) -> None:
    conclusion = Conclusion.of(result)
    headline, colour = conclusion.headline, colour_of(conclusion)
    say((headline, f"bold {colour}"), wrapped(f"{headline}  {name}", 2)[len(headline) :])
    for label, text in summary_rows(result):
        row(label, text)


def summary_rows(result: Result) -> Rows:
    diagnosis = diagnosis_rows(result["oom"]) if "oom" in result else []
    changes = lever_rows(result) + diagnosis + remedy_rows(result.get("remedy")) + tried_rows(result)
    return doubt_rows(result) + asking_rows(result) + figure_rows(result) + changes + remark_rows(result)


def figure_rows(result: Result) -> Rows:
    modelled = "a model of its policy" if result.get("allocator_source") == "model" else "the real allocator"
    rows = {
        "device": "device" in result and device_of(result),
        "allocator": "allocator" in result and f"{result['allocator']} ({modelled})",
        "versions": versions_of(result),
        "memory": _memory(result),
        "vLLM": "weight_bytes" in result.get("vllm", {}) and _vllm(result["vllm"]),
        "host": _host(result),
        "ranks": "world_size" in result and _ranks(result),
        "cards": "card_peaks" in result and _cards(result),
        "seen": "steps" in result and _seen(result),
        "batch": "largest_batch" in result
        and f"the largest has shape {' and '.join(map(str, result['largest_batch']))}",
        "at peak": kinds_line(result.get("peak_by_kind", {})),
        "lines": "oom" not in result and holder_lines(result.get("peak_holders", [])[:_LINES_SHOWN]),
        "managed": "managed_bytes" in result and f"{format_bytes(result['managed_bytes'])}, outside the allocator",
        "pages": result.get("page_moves") and f"{result['page_moves']:,} were moved",
        "fraction": "memory_fraction" in result
        and f"garbage_collection_threshold needs set_per_process_memory_fraction({result['memory_fraction']})",
        "KV": _kv(result),
        **speed_rows(result),
        "text": "text" in result and repr(result["text"]),
        "needle": "needle_found" in result and ("found" if result["needle_found"] else "not found"),
        "need": _need(result),
        "plan": "plan_hit_rate" in result and _plan(result),
        "why": "oom" not in result and result.get("reason"),
    }
    return [(label, text) for label, text in rows.items() if text]


def doubt_rows(result: Result) -> Rows:
    return [("doubt", text) for text in result.get("doubts", ())]


def asking_rows(result: Result) -> Rows:
    if "asking_command" not in result:
        return []
    how = "to send it a request from inside the job, give this after --, with your own path and data for the last curl:"
    return [("server", how), ("", result["asking_command"])]


def tried_rows(result: Result) -> Rows:
    return cure_rows(result.get("cures"), result.get("oom", {}).get("uncapped", {}))


def remark_rows(result: Result) -> Rows:
    lists = ("refused", "refused_connections"), ("inexact", "inexact"), ("note", "notes")
    return [(label, text) for label, key in lists for text in result.get(key, ())]


def versions_of(result: Result) -> str:
    """Those that the job ran under, and for a user's job where they are installed."""
    versions = result.get("versions", {})
    text = ", ".join(f"{name} {versions[key]}" for key, name in VERSION_NAMES.items() if key in versions)
    folder = result.get("environment")
    return f"{text}, in {folder}" if text and folder else text


def _vllm(vllm: Vllm) -> str:
    names = {"weight_bytes": "weights", "kv_bytes": "KV", "working_bytes": "activations and graphs"}
    parts = ", ".join(f"{name} {format_bytes(vllm[key])}" for key, name in names.items() if key in vllm)
    outside = ". The KV is outside PyTorch's allocator, and so outside the peaks" if vllm.get("maps_kv") else ""
    where = "each card" if vllm["cards"] > 1 else "the card"
    return f"it holds {format_bytes(vllm['held_bytes'])} of {where}: {parts}{outside}"


def _host(result: Result) -> str:
    if result.get("host_bytes", 0) < _LARGE_HOST_BYTES:
        return ""
    ranks = f" with {result['machine_ranks']} ranks" if "machine_ranks" in result else ""
    so_far = "" if Conclusion.of(result).fits or result.get("oom", {}).get("verdict") == "host" else ", until it ended"
    return f"{format_bytes(result['host_bytes'])} of RAM for a machine{ranks}, estimated{so_far}"


def _ranks(result: Result) -> str:
    text, peaks = f"rank {result.get('rank', 0)} of {result['world_size']}", result.get("rank_peaks", {})
    if len(peaks) < 2:
        return text
    listed = ", ".join(
        f"rank {rank} {format_bytes(peaks[rank])}" for rank in sorted(peaks, key=lambda each: (len(each), each))
    )
    return f"{text} {'ran out' if 'oom' in result else 'is the fullest'}. Peaks of those that ran: {listed}"


def _cards(result: Result) -> str:
    listed = ", ".join(f"cuda:{card} {format_bytes(peak)}" for card, peak in result["card_peaks"].items())
    return f"cuda:{result['card']} {'ran out' if 'oom' in result else 'is the fullest'}. Peaks: {listed}"


def _seen(result: Result) -> str:
    steps = f"{result['steps']:,} step{'s' * (result['steps'] != 1)}"
    if "reached_step" in result:
        where = "it runs out after" if "oom" in result else "it came to"
        steps = f"{where} step {result['reached_step']:,}, by running {steps} and leaping over the others"
    seen = [words for code, words in _SEEN.items() if code in result.get("seen", ())]
    text = f"{steps}. It met {', '.join(seen)}" if seen and "reached_step" in result else ", ".join([steps, *seen])
    phase = result.get("peak_phase")
    return f"{text}; the peak fell in {_PHASES.get(phase, phase)}" if phase else text


def remedy_rows(remedy: str | None) -> Rows:
    if remedy is None:
        return []
    sentence, *to_paste = remedy.split("\n")
    return [("cure", sentence), *(("", line) for line in to_paste)]


def _memory(result: Result) -> str:
    labels = {"peak_live_bytes": "live", "peak_reserved_bytes": "reserved", "budget_bytes": "budget"}
    text = ", ".join(f"{label} {format_bytes(result[key])}" for key, label in labels.items() if key in result)
    if "peak_live_bytes" not in result or result.get("oom", {}).get("verdict") == "host":
        return text
    if "oom" in result:
        return f"{text} (the peaks until it ran out)"
    return text if Conclusion.of(result).fits else f"so far: {text}"


def _need(result: Result) -> str:
    if "need" not in result:
        return ""
    least = least_budget_of(result) + resident_kv_words(result)
    context = "with the" if has_context(result) else "without a"
    less = ". With less KV on the card it can run in less" if resident_kv_words(result) else ""
    return f"{result['need']:.3f} of live; least budget {least}, {context} context{less}"


def _plan(result: Result) -> str:
    source = "uncapped run" if result["plan_source"] == "dry run" else result["plan_source"]
    served = f"{result['plan_hit_rate']:.2%} of requests were served from it"
    return f"{format_bytes(result['plan_bytes'])}, from the {source}; {served}"


def _kv(result: Result) -> str | None:
    if not Conclusion.of(result).fits or "host_pinned_bytes" not in result:
        return None
    resident = result["resident_kv_bytes"]
    return (
        f"{format_bytes(resident)} on the card, num_gpu_blocks={result['num_gpu_blocks']} "
        f"(live without it: {format_bytes(result['peak_live_bytes'] - resident)}); "
        f"{format_bytes(result['host_pinned_bytes'])} pinned; {format_bytes(result['h2d_bytes'])} copied to the card"
    )

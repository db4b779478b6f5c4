"""Memory that others measured on real cards, beside the virtual GPU's: `fidelity.py [WORD ...] [KEY=VALUE ...]`.

Words choose the rows whose program has one of them. Some need timm, diffusers or deepspeed: give their environment,
or one with the source's own torch, as `workload.environment=FOLDER`.
"""

from __future__ import annotations

import csv
import re
import sys
import tempfile
from pathlib import Path

from scale import sized
from tables import show

from alloclab.experiments.api import run
from alloclab.trials.records.result import Result

PUBLISHED = Path(__file__).with_name("published")


def published_rows() -> list[dict[str, str]]:
    with (PUBLISHED / "figures.tsv").open() as file:
        return list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))


def run_row(row: dict[str, str], folder: Path, *keys: str) -> Result:
    program, *arguments = row["program"].split()
    launcher = ["python"] if row["ranks"] == "1" else ["torchrun", f"--nproc_per_node={row['ranks']}"]
    settings = [
        *row["device"].split(),
        "steps=null",
        "rank=0",
        "trace=false",
        "rerun_uncapped=false",
        f"hydra.run.dir={folder}",
    ]
    (result,) = run(*settings, *keys, "--", *launcher, str(PUBLISHED / program), *arguments)
    return result


def figures_gib(result: Result) -> list[float]:
    """The statistics that the program printed, as it would on a card."""
    log = Path(result["folder"], "trial.log").read_text()
    if not (printed := re.findall(r"^figure (\S+)$", log, re.MULTILINE)):
        raise SystemExit(f"the job ended as {result['status']}: {result.get('reason')}\n{log[-2000:]}")
    return list(map(float, printed))


def compared(row: dict[str, str], result: Result) -> list[str]:
    """The published figure, ours, and the difference."""
    if row["statistic"] != "fits":
        published = list(map(float, row["published"].split()))
        pairs = zip(published, figures_gib(result)[-len(published) :], strict=True)
        real, ours = max(pairs, key=lambda pair: abs(pair[1] / pair[0] - 1))
        return [f"{real:.2f} GiB", f"{ours:.2f} GiB", f"{ours / real - 1:+.2%}"]
    verdict = {"ok": "with doubts" if result.get("doubts") else "yes", "oom": "no"}
    return [row["published"], verdict.get(result["status"], result["status"]), ""]


def main() -> None:
    keys, words = ([each for each in sys.argv[1:] if ("=" in each) == is_key] for is_key in (True, False))
    rows = [
        row for row in published_rows() if any(word in row["program"] for word in words or sized([""], tiny=["qwen3"]))
    ]
    credits = list(dict.fromkeys(row["credit"] for row in published_rows()))
    table = []
    for row in rows:
        with tempfile.TemporaryDirectory() as folder:
            figures = compared(row, run_row(row, Path(folder), *keys))
        card = row["card"] if row["ranks"] == "1" else f"{row['ranks']} x {row['card']}"
        table.append([row["job"], card, row["statistic"], *figures, str(credits.index(row["credit"]) + 1)])
        print(*table[-1], sep="; ", file=sys.stderr)
    show("Fidelity", ["job", "card", "statistic", "real card", "virtual GPU", "difference", "source"], table)
    print("", *(f"{number}. {credit}" for number, credit in enumerate(credits, 1)), sep="\n")


if __name__ == "__main__":
    main()

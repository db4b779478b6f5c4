"""`alloclab diff A B`: what changed at the peak between two trials or recordings."""

from __future__ import annotations

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

from ..comparing.difference import compare, print_difference
from ..comparing.peak import read_peak


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="alloclab diff", description="Say what changed at the peak, from A to B.")
    parser.add_argument("old", metavar="A", type=Path, help="a trial's folder, or a recording that `explain` reads")
    parser.add_argument("new", metavar="B", type=Path, help="likewise")
    parser.add_argument("--json", action="store_true", help="print JSON, with every line that changed")
    parser.add_argument("--device-index", type=int, help="of snapshots with several devices")
    options = parser.parse_args(arguments)
    difference = compare(*(read_peak(path.expanduser(), options.device_index) for path in (options.old, options.new)))
    if options.json:
        print(json.dumps(difference.to_json(), indent=2, default=str))
    else:
        print_difference(difference, "A", "B")
    return 0

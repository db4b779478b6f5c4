"""`accelerate launch` is shown as many cards as it is asked to use, and does not try its port.

It starts its ranks through torchrun or DeepSpeed's launcher. whole_job/batches.py knows its sharded samplers.
"""

from __future__ import annotations

import argparse
import sys

from ...devices.patching import patch
from .parts import Parts

RELEASES = ("accelerate 1.16.0",)


def install(parts: Parts) -> None:
    if not (gpu := parts.hooks.measurement.gpu):
        return
    patch("accelerate.utils.launch:is_port_in_use", lambda *_: False, lazily=True)  # it would connect to the port
    if any("accelerate" in word for word in sys.orig_argv[1:3]):  # it starts one process unless it finds several cards
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        parser.add_argument("--num_processes", "--num-processes", nargs="?")
        count = parser.parse_known_args(sys.orig_argv)[0].num_processes or ""
        if count.isdigit():
            gpu.show_cards(int(count))

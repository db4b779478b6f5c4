"""On PYTHONPATH, this puts the virtual GPU under every process of a trial that believes it has a real card."""

import ctypes
import os
import sys
import tempfile

from alloclab.devices.on_import import on_import
from alloclab.devices.presets import virtual_card
from alloclab.devices.virtual import VirtualGPU


def answer_for_the_driver():
    """CuPy's classes are real; only its two questions to the driver are answered here."""
    cuda = sys.modules["cupy.cuda"]
    cuda.runtime.getDevice = lambda: 0
    cuda.get_current_stream = lambda: cuda.Stream.null


def stand_in_for_a_compiler():
    from alloclab.probe.compiling.kernels import kernels
    from alloclab.probe.integrations.triton import adapt_triton

    kernels.gpu = gpu
    adapt_triton(os.path.join(tempfile.gettempdir(), "alloclab_mock_card_triton"))


if library := os.environ.get("MOCK_LIBRARY"):
    ctypes.CDLL(None).dlopen(library.encode(), os.RTLD_GLOBAL | os.RTLD_LAZY)
gpu = VirtualGPU(virtual_card("rtx3090"))
gpu.show_cards(int(os.environ.get("MOCK_CARDS", 1)))
on_import("cupy.cuda", after=answer_for_the_driver)
on_import("alloclab.runtime.holder", after=stand_in_for_a_compiler)

"""On PYTHONPATH, this puts the virtual GPU under each process of a job that `alloclab exec` runs. It needs nothing
installed: alloclab's own sitecustomize runs it, and by the time that torch is imported has made alloclab importable."""

import os
import sys


class BeforeTorch:
    @staticmethod
    def find_spec(name, *_):
        if name == "torch" and BeforeTorch in sys.meta_path:
            sys.meta_path.remove(BeforeTorch)
            from alloclab.devices import Device
            from alloclab.devices.virtual import VirtualGPU

            if "MOCK_ANY_RELEASE" in os.environ:  # this is how a new one gets checked
                sys.modules["alloclab.allocators.in_job"].NEWEST_TORCH = (99,)
            VirtualGPU(Device("virtual", "mock", 24135 << 20, 371 << 20, (8, 6), 82, 1536, 100 << 10, 6 << 20))


sys.meta_path.insert(0, BeforeTorch)

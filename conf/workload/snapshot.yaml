kind: snapshot
path: null  # a PyTorch snapshot, an RMM log or an alloclab trace
device_index: auto  # the one that ran out of memory, else the fullest
start: auto  # of a mid-run recording: its recorded layout, or its blocks on an empty device

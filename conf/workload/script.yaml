kind: script
path: null  # an unchanged PyTorch script
args: null  # as a shell would take them, or a list
cupy: auto  # whether CuPy shares the allocator; auto: if the script imports it
files: safe  # safe: a run without real numbers cannot change your files; direct: it writes and deletes as it likes
network: read  # read: such a run can download over HTTP, and send nothing; direct: it connects as it likes
environment: auto  # auto: where your shell finds the command; own: alloclab's; or the folder of a venv or conda environment

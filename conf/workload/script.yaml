kind: script
path: null  # an unchanged PyTorch script
args: null  # as a shell would take them, or a list
cupy: auto  # whether CuPy shares the allocator; auto: if the script imports it

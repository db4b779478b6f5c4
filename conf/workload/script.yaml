kind: script
path: null  # an unchanged PyTorch script
args: null  # as a shell would take them, or a list

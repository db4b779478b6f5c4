kind: cpu
threads: null  # PyTorch chooses

schedule: gpu_only
offload_weights: false
num_gpu_layers: auto  # with offload_weights: how many layers stay on the card
compile: false

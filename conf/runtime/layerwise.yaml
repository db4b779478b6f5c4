schedule: layerwise
offload_weights: false
num_gpu_layers: auto  # with offload_weights: how many layers stay on the card
num_gpu_experts: auto  # of a mixture: how many of each layer's experts stay on the card
graphs: auto  # or false: whether decode replays CUDA graphs
compile: false

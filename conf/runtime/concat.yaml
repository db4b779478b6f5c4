schedule: concat
offload_weights: false
num_gpu_layers: auto  # with offload_weights: how many layers stay on the card
num_gpu_experts: auto  # of a mixture: how many of each layer's experts stay on the card
preallocate_output: false  # write the MLP into one tensor, with no cat
chunk_rope: false  # apply fp32 RoPE a chunk at a time

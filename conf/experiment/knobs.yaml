# @package _global_
# Chunk, buffers and utilization at 64k tokens on an RTX 3090.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      device: rtx3090
      chunk: 64,256,1024,4096
      num_kv_buffers: 1,2,4
      utilization: 0.75,0.9

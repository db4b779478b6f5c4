# @package _global_
# What was tried against it: lower utilization, one buffer for four, smaller chunks.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      device: rtx3090
      tokens: 65024
      num_gpu_blocks: 0
      runtime: concat
      utilization: 0.9,0.75
      num_kv_buffers: 4,1
      chunk: 4096,1024,128

# @package _global_
# The failure: Llama 3.1 8B at 64k tokens on an RTX 3090, with RoPE whole and chunked.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      device: rtx3090
      tokens: 65024
      num_gpu_blocks: 0
      runtime: concat
      chunk: 128
      num_kv_buffers: 1
      utilization: 1
      ++runtime.chunk_rope: false,true

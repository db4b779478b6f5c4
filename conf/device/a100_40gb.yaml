kind: virtual
name: a100_40gb
memory: 39.39GiB  # as CUDA reports it
context: 500MiB  # an estimate
capability: "8.0"
sms: 108
threads_per_sm: 2048
shared_memory_per_sm: 164KiB
l2_cache: 40MiB
# Published rates. Half precision is dense, with fp32 accumulation; the link is PCIe x16, one way.
half_tflops: 312
float_tflops: 19.5
memory_gb_s: 1555
link_gb_s: 31.5
# The share of each that kernels sustain, in the benchmarks that docs/design/timing.md lists.
half_share: 0.79  # 246 of 312
float_share: 0.93  # 18.1 of 19.5
memory_share: 0.83  # an estimate
attention_share: 0.6  # an estimate
cudnn_attention_share: 0.6  # an estimate
link_share: 0.79  # 25 of 31.5, on PCIe 4
# The machine that it usually stands in.
count: null
peer_gb_s: 219  # NVLink
peer_access: true
network_gb_s: 23.5  # 200 Gb/s a card
operator_us: 20
price: null

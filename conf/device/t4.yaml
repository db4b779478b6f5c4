kind: virtual
name: t4
memory: 14.56GiB  # as CUDA reports it
context: 135MiB  # worked out from an OOM message of a real card
capability: "7.5"
sms: 40
threads_per_sm: 1024
shared_memory_per_sm: 64KiB
l2_cache: 4MiB
# Published rates. Half precision is dense, with fp32 accumulation; the link is PCIe x16, one way.
half_tflops: 65
float_tflops: 8.1
memory_gb_s: 320
link_gb_s: 15.75
# The share of each that kernels sustain, in the benchmarks that docs/design/timing.md lists.
half_share: 0.64  # 41.9 of 65
float_share: 0.51  # 4.17 of 8.1
memory_share: 0.75  # 240 of 320
attention_share: 0.2  # an estimate
cudnn_attention_share: 0.2  # an estimate
link_share: 0.79  # 25 of 31.5, on PCIe 4
# The machine that it usually stands in.
count: null
peer_gb_s: 3.5  # PCIe 3, an estimate
peer_access: true
network_gb_s: 1.5  # 100 Gb/s for eight cards
operator_us: 20
price: null

kind: virtual
name: b200
memory: 178.35GiB  # as CUDA reports it
context: 820MiB  # an estimate
capability: "10.0"
sms: 148
threads_per_sm: 2048
shared_memory_per_sm: 228KiB
l2_cache: 126MiB
# Published rates. Half precision is dense, with fp32 accumulation; the link is PCIe x16, one way.
half_tflops: 2250
float_tflops: 80
memory_gb_s: 8000
link_gb_s: 63
# The share of each that kernels sustain, in the benchmarks that docs/design/timing.md lists.
half_share: 0.68  # 1491 of 2250
float_share: 0.83  # 66.2 of 80
memory_share: 0.8  # 6400 of 8000
attention_share: 0.17  # 379 of 2250
cudnn_attention_share: 0.5  # an estimate
link_share: 0.79  # 25 of 31.5, on PCIe 4
# The machine that it usually stands in.
count: null
peer_gb_s: 664  # NVLink
peer_access: true
network_gb_s: 47  # 400 Gb/s a card
operator_us: 20
price: null

kind: virtual
name: l4
memory: 22.04GiB  # as CUDA reports it
context: 220MiB  # an estimate
capability: "8.9"
sms: 58  # an estimate
threads_per_sm: 1536
shared_memory_per_sm: 100KiB
l2_cache: 48MiB
# Published rates. Half precision is dense, with fp32 accumulation; the link is PCIe x16, one way.
half_tflops: 121
float_tflops: 30.3
memory_gb_s: 300
link_gb_s: 31.5
# The share of each that kernels sustain, in the benchmarks that docs/design/timing.md lists.
half_share: 0.59  # 70.9 of 121
float_share: 0.51  # 15.4 of 30.3
memory_share: 0.78  # 235 of 300
attention_share: 0.5  # an estimate
cudnn_attention_share: 0.5  # an estimate
link_share: 0.79  # 25 of 31.5, on PCIe 4
# The machine that it usually stands in.
count: null
peer_gb_s: 7  # PCIe 4, where machines gave 1.5 to 20
peer_access: true
network_gb_s: 1.5  # 100 Gb/s for eight cards
operator_us: 20
price: null

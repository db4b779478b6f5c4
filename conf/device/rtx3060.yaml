kind: virtual
name: rtx3060
memory: 11.63GiB  # as CUDA reports it
context: 160MiB  # an estimate
capability: "8.6"
sms: 28
threads_per_sm: 1536
shared_memory_per_sm: 100KiB
l2_cache: 2.25MiB  # an estimate
# Published rates. Half precision is dense, with fp32 accumulation; the link is PCIe x16, one way.
half_tflops: 25.5  # an estimate
float_tflops: 12.7  # an estimate
memory_gb_s: 360  # an estimate
link_gb_s: 31.5
# The share of each that kernels sustain, in the benchmarks that docs/design/timing.md lists.
half_share: 1  # 26 of 25.5
float_share: 0.58  # 7.4 of 12.7
memory_share: 0.92  # 330 of 360
attention_share: 0.92  # an estimate
cudnn_attention_share: 0.92  # an estimate
link_share: 0.79  # 25 of 31.5, on PCIe 4
# The machine that it usually stands in.
count: null
peer_gb_s: 7  # PCIe 4, where machines gave 1.5 to 20
peer_access: false
network_gb_s: 1.5  # 100 Gb/s for eight cards
operator_us: 20
price: null

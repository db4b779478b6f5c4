kind: virtual
name: a10g
memory: 22.06GiB  # as CUDA reports it
context: 310MiB  # an estimate
capability: "8.6"
sms: 80
threads_per_sm: 1536
shared_memory_per_sm: 100KiB
l2_cache: 6MiB
# Published rates. Half precision is dense, with fp32 accumulation; the link is PCIe x16, one way.
half_tflops: 70  # an estimate
float_tflops: 35
memory_gb_s: 600
link_gb_s: 31.5
# The share of each that kernels sustain, in the benchmarks that docs/design/timing.md lists.
half_share: 0.9  # an estimate
float_share: 0.6  # an estimate
memory_share: 0.78  # an estimate
attention_share: 0.85  # an estimate
cudnn_attention_share: 0.85  # an estimate
link_share: 0.79  # 25 of 31.5, on PCIe 4
# The machine that it usually stands in.
count: null
peer_gb_s: 7  # PCIe 4, where machines gave 1.5 to 20
peer_access: true
network_gb_s: 1.5  # 100 Gb/s for eight cards
operator_us: 20
price: null

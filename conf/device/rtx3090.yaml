kind: virtual
name: rtx3090
memory: 23.57GiB  # as CUDA reports it
context: 371MiB  # worked out from an OOM message of a real card
capability: "8.6"
sms: 82
threads_per_sm: 1536
shared_memory_per_sm: 100KiB
l2_cache: 6MiB
# Published rates. Half precision is dense, with fp32 accumulation; the link is PCIe x16, one way.
half_tflops: 71
float_tflops: 35.6
memory_gb_s: 936
link_gb_s: 31.5

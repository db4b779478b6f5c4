kind: virtual
name: h100_80gb
memory: 79.10GiB  # as CUDA reports it
context: 620MiB  # an estimate
capability: "9.0"
sms: 132
threads_per_sm: 2048
shared_memory_per_sm: 228KiB
l2_cache: 50MiB

kind: virtual
name: a100_40gb
memory: 39.39GiB  # as CUDA reports it
context: 500MiB  # an estimate
capability: "8.0"
sms: 108
threads_per_sm: 2048
shared_memory_per_sm: 164KiB
l2_cache: 40MiB

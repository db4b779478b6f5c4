kind: virtual
name: rtx3090
memory: 23.57GiB  # as CUDA reports it
context: 371MiB  # worked out from an OOM message of a real card
capability: "8.6"
sms: 82
threads_per_sm: 1536
shared_memory_per_sm: 100KiB
l2_cache: 6MiB

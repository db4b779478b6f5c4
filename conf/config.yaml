defaults:
  - _self_
  - allocator: caching
  - device: auto
  - model: llama3_8b
  - runtime: layerwise
  - workload: inference
  - experiment: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

chunk_size: 4096  # tokens a step
chunk: ${chunk_size}  # the same key under its short name
num_kv_buffers: 4
num_gpu_blocks: auto
block_size: 1024
kv_format: exact  # or the bits of keys and values, which is lossy: k8v8, k8v4, k4v4
weight_format: exact  # or int8, which is lossy

utilization: 0.9  # the share of the card this process may hold, context included; 1 for a script
budget: null  # the same in bytes, such as 20GiB
host_memory: null  # the RAM of one of the job's machines, such as 64GiB

steps: auto  # after which a job is stopped; null: none; auto: a command after -- leaps to its end, or with real numbers stopped after 3
value: null  # stands for {} in a job's command
rank: auto  # of a distributed job, the one that the virtual GPU runs; auto: the first, the last and each stage of a pipeline
levers: none  # changes to try on a rehearsed job, such as checkpointing+autocast; docs/reference/levers.md lists them

batch: 1  # sequences at once, for workload=transformers
tokens: ${model.tokens}
new_tokens: 16
dtype: bfloat16
prompt: null
prompt_file: null
allow_untrained_length: false
seed: 0

warmup: 1  # untimed passes on a real GPU or the CPU; the first is the one whose memory is reported
repeats: 3  # timed passes after them; 0 turns timing off

trace: true  # record every allocation of the first pass
min_budget: false  # replay the trace to find the least cap that works; on where allocators vary
rerun_uncapped: true  # after an OOM, find out what the whole job needs, and what cures it

timeout_s: 3600  # for each trial
jobs: auto  # trials at once
mlflow:
  experiment: alloclab

hydra:
  job:
    name: alloclab
  run:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
  sweep:
    dir: multirun/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
  help:
    app_name: alloclab
    template: |
      Does this job fit on this GPU, under which allocator and settings, and if not, why?

        alloclab KEY=VALUE ...          one trial
        alloclab -m KEY=A,B,C ...       a sweep
        alloclab KEY=VALUE -- COMMAND   your own job, as you launch it
        alloclab experiment=NAME        a named sweep
        alloclab fit KEY=VALUE ...      the fastest settings that fit
        alloclab report [FOLDER]        rebuild a sweep's report
        alloclab explain [FILE]         why a result, a snapshot or an error message ran out of memory
        alloclab diff A B               what changed at the peak between two trials or recordings
        alloclab check KEY=VALUE ...    for CI: fail on an OOM, a doubt, or growth past a baseline
        alloclab contract KEY=VALUE ... run the contract suite on an allocator
        alloclab ui                     browse the runs in MLflow

      --json prints a trial or a sweep as JSON. --cfg job prints the settings that would run.
      -v or --verbose logs what each stage starts and decides, on standard error.

      == Groups ==
      $APP_CONFIG_GROUPS
      == Keys ==
      $CONFIG

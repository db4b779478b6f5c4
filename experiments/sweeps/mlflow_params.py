"""Which of a trial's settings MLflow shows, and how."""

from __future__ import annotations

from typing import Any

from ..config.trials import Trial, TrialSet

_OF_GENERATION = (
    *("model", "chunk", "chunk_size", "tokens", "new_tokens", "batch", "dtype", "prompt", "prompt_file"),
    *("allow_untrained_length", "seed", "warmup", "repeats"),
)
_OF_OUR_RUNTIME = ("runtime", "num_kv_buffers", "num_gpu_blocks", "block_size", "kv_format", "weight_format")
_OF_A_JOB = ("steps", "value", "rank", "levers")
_UNUSED = {
    "inference": _OF_A_JOB,
    "transformers": _OF_OUR_RUNTIME + _OF_A_JOB,
    "script": _OF_GENERATION + _OF_OUR_RUNTIME,
    "snapshot": _OF_GENERATION + _OF_OUR_RUNTIME + _OF_A_JOB,
}


def used_params(trial: Trial, trial_set: TrialSet) -> dict[str, Any]:
    """Every config has the keys of every workload. Those of another stay only if the sweep is over them."""
    unused = _UNUSED.get(trial.params.get("workload.kind", ""), ())
    return {
        key: value
        for key, value in trial.params.items()
        if key.partition(".")[0] not in unused or key in trial_set.varying
    }


def followers_of(trial_set: TrialSet) -> set[str]:
    """Settings that differ only because a swept key does, as `chunk` follows `chunk_size`.

    They are logged as tags, since MLflow's Compare page plots the first params that differ.
    """
    keys = {key for trial in trial_set.trials for key in trial.params} - set(trial_set.varying)
    return {key for key in keys if len({str(trial.params.get(key)) for trial in trial_set.trials}) > 1}

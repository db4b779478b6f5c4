"""Whose code is followed: the user's, and that of any library that might decide what a job does."""

from __future__ import annotations

import re
import sys
import sysconfig
from typing import Any

# These compute, load, store and report, and leave the decisions to their callers. Following them would only cost time,
# and their counters, such as those of queues and files, must stay as they are.
_SERVANTS = frozenset({
    "alloclab", "torch", "triton", "numpy", "scipy", "pandas", "polars", "pyarrow", "sklearn", "sympy", "networkx",
    "einops", "PIL", "cv2", "matplotlib", "seaborn", "datasets", "fsspec", "huggingface_hub", "tokenizers",
    "safetensors", "kernels", "tqdm", "rich", "loguru", "wandb", "mlflow", "tensorboard", "tensorboardX", "google",
    "yaml", "omegaconf", "pydantic", "jinja2", "packaging", "typing_extensions", "psutil", "filelock", "requests",
    "urllib3", "httpx", "regex", "lightning_utilities", "fontTools", "pyparsing", "sqlalchemy",
})  # fmt: skip
# Also those that libraries bring along.
_PROGRESS_BARS = re.compile(r"(^|\.)tqdm(\.|$)|^rich\.|\.callbacks\.progress\.")
_SCHEDULERS = "torch.optim.lr_scheduler"  # a job may test its learning rate
_GENERATED = ("<eval_with_key>", "<frozen ")


def is_a_progress_bar(module_globals: dict[str, Any]) -> bool:
    return bool(_PROGRESS_BARS.search(str(module_globals.get("__name__"))))


def is_followed(file: str, module_globals: dict[str, Any]) -> bool:
    module = str(module_globals.get("__name__"))
    if file.startswith(_GENERATED) or (module.partition(".")[0] in _SERVANTS and module != _SCHEDULERS):
        return False
    if "-packages/" in file:
        return not is_a_progress_bar(module_globals)
    return not file.startswith(sysconfig.get_path("stdlib"))


def is_followed_class(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    if kind.__module__ in ("__main__", "__mp_main__") or module is None:
        return True
    file = getattr(module, "__file__", None)
    return isinstance(file, str) and is_followed(file, vars(module))

"""Turns a hub id or a folder into a folder, or says why it cannot.

The hub's client is slow to import, and a preset or a folder needs none, so it is imported only for a download.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

_PRETRAINED_FILES = ["*.json", "model*.safetensors", "tokenizer*", "merges.txt", "*.jinja"]
GGUF_REFUSED = "GGUF files are not read. Use the model in safetensors, which weight_format=int8 can round"


class ModelNotFound(ValueError):
    pass


def fetch(name: str, *, weights: bool) -> Path:
    """Without `weights`, only config.json is needed."""
    path = Path(name).expanduser()
    if path.name == "config.json" and path.is_file():
        return path.parent
    if path.suffix.lower() == ".gguf":
        raise ModelNotFound(f"{name}: {GGUF_REFUSED}")
    if path.is_dir():
        if not (path / "config.json").is_file() and any(path.glob("*.gguf")):
            raise ModelNotFound(f"{name}: {GGUF_REFUSED}")
        if not (path / "config.json").is_file():
            raise ModelNotFound(f"the folder {name} has no config.json")
        return path
    if name.startswith(("/", ".", "~")) or path.exists():
        raise ModelNotFound(f"there is no folder {name}")
    return _download(name, weights=weights)


def _transfer_errors() -> tuple[type[Exception], ...]:
    """The hub's own HTTP error derives from its HTTP library's, whichever that is. Xet raises RuntimeError."""
    from huggingface_hub import errors

    return (*errors.HfHubHTTPError.__bases__, OSError, RuntimeError)


def _download(name: str, *, weights: bool) -> Path:
    from huggingface_hub import errors, hf_hub_download

    try:
        folder = Path(hf_hub_download(name, "config.json")).parent
        return _download_weights(name) if weights else folder
    except errors.GatedRepoError as error:
        raise ModelNotFound(
            f"{name} is gated: accept its licence at https://huggingface.co/{name}, then run `hf auth login`"
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise ModelNotFound(
            f"{name} was not found, as a folder or on the hub. Check the spelling; if it is private, `hf auth login`"
        ) from error
    except errors.RemoteEntryNotFoundError as error:
        raise ModelNotFound(
            f"{name} was not found on the hub, or has no config.json, as a repository of GGUF files has none"
        ) from error
    except _transfer_errors() as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        if reason.startswith(("401", "403")):  # a mirror may refuse without saying why
            reason += " It may be gated, private or misspelled."
        raise ModelNotFound(
            f"{name} is not a folder, is not cached, and the hub did not supply it: {reason}"
        ) from error


def _download_weights(name: str) -> Path:
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=_PRETRAINED_FILES))
    except errors.HfHubHTTPError:
        raise
    except _transfer_errors() as error:
        raise ModelNotFound(
            f"the download of {name} stopped partway ({type(error).__name__}: {error}). Check the connection and the "
            "free disk space, then run the command again: finished files are kept"
        ) from error


def read_config(folder: Path, name: str = "config.json") -> dict[str, Any]:
    try:
        config = json.loads((folder / name).read_bytes(), object_hook=_as_float)  # bytes may have a BOM or be UTF-16
    except (OSError, ValueError, TypeError) as error:
        raise ModelNotFound(f"cannot read {folder / name}: {error}") from error
    if not isinstance(config, dict):
        raise ModelNotFound(f"{folder / name} does not hold a JSON object")
    return config


def _as_float(fields: dict[str, Any]) -> Any:
    """transformers saves infinity as {"__float__": "Infinity"}."""
    return float(fields["__float__"]) if fields.keys() == {"__float__"} else fields


def stop_ids(folder: Path) -> frozenset[int]:
    """The tokens that end generation."""
    name = "generation_config.json" if (folder / "generation_config.json").is_file() else "config.json"
    ids = read_config(folder, name).get("eos_token_id")
    return frozenset([] if ids is None else ids if isinstance(ids, list) else [ids])

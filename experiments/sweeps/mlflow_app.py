"""The server that `alloclab ui` runs: MLflow's own, with `mlflow_app.js` added to its page."""

from __future__ import annotations

from pathlib import Path
from typing import Any

NAME = "alloclab"  # of this app among the entry points of pyproject.toml


def create_app() -> Any:
    from mlflow.server import app, fastapi_app

    script = Path(__file__).with_suffix(".js").read_text("utf-8")
    index = Path(app.static_folder or "", "index.html").read_text("utf-8")
    app.view_functions["serve"] = lambda: index.replace("<head>", f"<head><script>{script}</script>", 1)
    return fastapi_app.create_fastapi_app()

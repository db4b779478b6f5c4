"""`python -m alloclab.experiments.trial FOLDER` reads spec.json there, runs every stage and writes result.json.

It needs neither Hydra nor MLflow.
"""

from __future__ import annotations

import signal
import sys
from pathlib import Path

from ..trials.child import die_with_parent
from ..trials.conclusion import Conclusion
from ..trials.errors import BadInput
from ..trials.records.files import LOG
from ..trials.records.folder import require_trials_folder
from ..trials.records.spec import read_spec
from ..trials.trial_process import TrialProcess


def main(where: str) -> None:
    die_with_parent()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    folder = Path(where)
    try:
        spec = read_spec(folder)
        require_trials_folder(folder)
        result = TrialProcess(spec, folder.absolute()).wait()
    except BadInput as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    if (folder / LOG).exists():
        sys.stdout.buffer.write((folder / LOG).read_bytes())
    sys.exit(0 if Conclusion.of(result).is_decided else 1)


if __name__ == "__main__":
    main(sys.argv[1])

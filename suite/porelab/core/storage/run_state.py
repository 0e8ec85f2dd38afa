"""Tolerant readers of a run's `progress.json` and `failure.json`, neither of which holds a result."""

from porelab.core.errors import InputError
from porelab.core.storage.store import Failure, Progress, RunDirectory


def read_progress(run_directory: RunDirectory) -> Progress | None:
    """Return the progress in `run_directory`, or None if the file is missing or corrupt. The next step rewrites it."""
    try:
        return run_directory.load_progress()
    except InputError:
        return None


def read_failure(run_directory: RunDirectory) -> Failure | None:
    """Return the failure in `run_directory`, or None if there is none.

    A corrupt file is a failure of unknown cause, which any job retries.
    """
    try:
        return run_directory.load_failure()
    except InputError:
        path = run_directory.path / "failure.json"
        return Failure(cause=f"{path} is corrupt; `porelab logs` shows the cause.", at=path.stat().st_mtime)

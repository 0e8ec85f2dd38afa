"""The store and its run directories, which are the only source of truth for which runs are done."""

import io
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import Field

from porelab.core.errors import ClaimLostError, InputError, join_truncated
from porelab.core.files import open_atomically, write_atomically
from porelab.core.runs import Run
from porelab.core.settings import Record

ID_LENGTH = 16
CHECKPOINT_FILE = "checkpoint.pt"
PREVIOUS_CHECKPOINT_FILE = "checkpoint.previous.pt"


class Progress(Record):
    """A run's `progress.json`. All state up to `step` is on disk."""

    step: int
    steps: int
    scores: dict[str, float] = Field(default_factory=dict)
    """The latest results on validation data."""
    device: str = "cpu"
    wall_s: float = 0.0
    resumed_from: int = 0


class Failure(Record):
    """A run's `failure.json`: why its last attempt failed."""

    cause: str
    job_id: str | None = None
    at: float = Field(default_factory=time.time)


def read_record[R: Record](record_class: type[R], path: Path) -> R | None:
    """Parse the JSON file at `path` as `record_class`. Return None if it is missing; raise `InputError` if invalid."""
    try:
        return record_class.model_validate_json(path.read_bytes())
    except FileNotFoundError:
        return None
    except ValueError as error:
        raise InputError(f"{path} is damaged or comes from a newer porelab: {error}") from None


@dataclass(frozen=True)
class RunDirectory:
    """The files of one run. Every write raises `ClaimLostError` once `fence_path` exists."""

    path: Path
    fence_path: Path | None = None
    """The file that another process creates when it takes over this run's claim."""

    @property
    def is_done(self) -> bool:
        return self.get_table_path("runs").exists()

    def get_table_path(self, table: str) -> Path:
        """Return the path of the Parquet file for `table`."""
        return self.path / f"{table}.parquet"

    @property
    def checkpoint_paths(self) -> tuple[Path, Path]:
        """The paths of the latest and the previous checkpoint."""
        return self.path / CHECKPOINT_FILE, self.path / PREVIOUS_CHECKPOINT_FILE

    def validate_claim(self) -> None:
        """Raise `ClaimLostError` if another process has taken over this run."""
        if self.fence_path and self.fence_path.exists():
            raise ClaimLostError(f"Another process has taken over run {self.path.name}.")

    def write_file(self, name: str, content: str | bytes | Record) -> None:
        """Write `content` atomically to the file `name`. A `Record` is serialized as JSON."""
        self.validate_claim()
        write_atomically(self.path / name, content.model_dump_json() if isinstance(content, Record) else content)

    def write_checkpoint(self, content: bytes) -> None:
        """Write `content` as the latest checkpoint. The existing one becomes the previous one after the sync."""
        latest_path, previous_path = self.checkpoint_paths

        def rotate_checkpoint() -> None:
            self.validate_claim()
            with suppress(FileNotFoundError):
                latest_path.replace(previous_path)

        self.validate_claim()
        with open_atomically(latest_path, before_rename=rotate_checkpoint) as file:
            file.write(content)

    def delete_checkpoints(self) -> None:
        """Delete both checkpoints, if they exist."""
        for path in self.checkpoint_paths:
            path.unlink(missing_ok=True)

    def write_table(self, table: str, rows: Iterable[Mapping[str, Any]]) -> None:
        """Write `rows` with the schema of `table`, adding the column `run_id`."""
        # Imported here because `status` needs no Arrow, and starts faster without it.
        import pyarrow as pa
        import pyarrow.parquet as pq

        from porelab.core.storage.schemas import PARQUET_WRITE_OPTIONS, SCHEMAS

        content = io.BytesIO()
        rows_with_id = [{"run_id": self.path.name, **row} for row in rows]
        pq.write_table(pa.Table.from_pylist(rows_with_id, SCHEMAS[table]), content, **PARQUET_WRITE_OPTIONS)
        self.write_file(self.get_table_path(table).name, content.getvalue())

    def write_scalars(self, scalars: Iterable[tuple[str, float, str | None]]) -> None:
        """Write the `scalars` table from (name, value, unit) tuples."""
        self.write_table("scalars", [{"name": name, "value": value, "unit": unit} for name, value, unit in scalars])

    def load_run(self) -> Run | None:
        """Return `spec.json`, or None if it is missing. Raise `InputError` if it is corrupt."""
        return read_record(Run, self.path / "spec.json")

    def load_progress(self) -> Progress | None:
        """Return `progress.json`, or None if it is missing. Raise `InputError` if it is corrupt."""
        return read_record(Progress, self.path / "progress.json")

    def load_failure(self) -> Failure | None:
        """Return `failure.json`, or None if it is missing. Raise `InputError` if it is corrupt."""
        return read_record(Failure, self.path / "failure.json")


@dataclass(frozen=True)
class Store:
    """A directory of runs, jobs, searches, collected tables and caches."""

    root: Path

    @classmethod
    def from_path(cls, path: "str | Path | Store", must_exist: bool = False) -> "Store":
        """Return the store at `path`. Raise `InputError` if that is a file, or is missing with `must_exist`."""
        root = path.root if isinstance(path, Store) else Path(path).expanduser().resolve()
        if not root.is_dir() and (must_exist or root.exists()):
            raise InputError(f"There is no store at {root}. Pass your results directory with --store.")
        return cls(root)

    @property
    def cache_directory(self) -> Path:
        """Digests, decoded images and pretrained weights. Deleting it loses no result."""
        return self.root / "cache"

    def get_run_directory(self, run_id: str) -> RunDirectory:
        """Return the directory of `run_id`, which need not exist."""
        return RunDirectory(self.root / "runs" / run_id)

    def list_started_ids(self) -> set[str]:
        """Return the ids of all runs that have a directory."""
        runs_directory = self.root / "runs"
        if not runs_directory.is_dir():
            return set()
        # The length check excludes a user's copy of a run directory, such as ID.bak.
        return {entry.name for entry in os.scandir(runs_directory) if len(entry.name) == ID_LENGTH and entry.is_dir()}

    def resolve_run_id(self, id_prefix: str, additional_ids: Iterable[str] = ()) -> str:
        """Return the one id, among started runs and `additional_ids`, that begins with `id_prefix`.

        Raise `InputError` if none or several do.
        """
        matching_ids = sorted(
            run_id for run_id in self.list_started_ids().union(additional_ids) if run_id.startswith(id_prefix)
        )
        if len(matching_ids) != 1:
            cause = (
                f"is ambiguous: it matches {join_truncated(matching_ids)}"
                if matching_ids
                else f"matches no run in {self.root}"
            )
            raise InputError(f"{id_prefix!r} {cause}. `porelab status` lists the ids.")
        return matching_ids[0]

    def list_done_ids(self, run_ids: Iterable[str] | None = None) -> set[str]:
        """Return the ids of the completed runs, restricted to `run_ids` if given."""
        return set(self.read_completion_times(run_ids))

    def read_completion_times(self, run_ids: Iterable[str] | None = None) -> dict[str, int]:
        """Return the mtime in nanoseconds of each completed run's `runs.parquet`, restricted to `run_ids` if given."""
        started_ids = self.list_started_ids()
        completion_times = {}
        for run_id in started_ids if run_ids is None else started_ids.intersection(run_ids):
            with suppress(FileNotFoundError):
                # Building a Path would take longer than the system call.
                completion_times[run_id] = os.stat(f"{self.root}/runs/{run_id}/runs.parquet").st_mtime_ns  # noqa: PTH116
        return completion_times


def load_finished_run(
    run_reference: str | Path, store: str | Path | Store, kinds: Sequence[str]
) -> tuple[Run, RunDirectory]:
    """Return the run and directory for `run_reference`: a directory, or an id or id prefix in `store`.

    Raise `InputError` if the run is unfinished or its kind is not in `kinds`.
    """
    run_directory = RunDirectory(Path(run_reference))
    if not (run_directory.path / "spec.json").exists():
        store = Store.from_path(store, must_exist=True)
        run_directory = store.get_run_directory(store.resolve_run_id(str(run_reference)))
    run = run_directory.load_run()
    if not run or not run_directory.is_done:
        raise InputError(f"Run {run_directory.path.name} is not finished. `porelab status` shows why.")
    if run.spec.kind not in kinds:
        raise InputError(f'Run {run.id} is of the kind "{run.spec.kind}", but the kind "{kinds[0]}" is required.')
    return run, run_directory

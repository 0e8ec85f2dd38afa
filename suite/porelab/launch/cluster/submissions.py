"""The stored records of SLURM submissions, and the queue state of their shards."""

import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from porelab.core.errors import InputError
from porelab.core.jobs import Resources, Search
from porelab.core.runs import Run
from porelab.core.settings import Record
from porelab.core.storage.store import Store, read_record
from porelab.launch import scheduler

SUBMISSION_FILE_NAME = "submission.json"


class JobArray(Record):
    """One SLURM job array of a submission. `job_ids` is empty until sbatch has accepted it."""

    name: str
    """The SLURM job name. It is unique, so another job that reuses a job id is never mistaken for this one."""
    shards: tuple[tuple[str, ...], ...]
    """The ids of each shard's runs, or of its search."""
    job_ids: tuple[str, ...] = ()


class Submission(Record):
    """The contents of submission.json: the job arrays that the user `uid` submitted for `job`."""

    id: str
    job: str
    uid: int
    arrays: tuple[JobArray, ...]


class Shard(Record):
    """The complete input of one SLURM job, which reads neither the job file nor the site file."""

    store: Path
    runs: tuple[Run, ...]
    search: Search | None
    resources: Resources
    hardware: str
    gpus: int
    slots: int
    code_version: str
    libraries: dict[str, str]
    max_requeues: int
    warning_s: int
    local_disk: str | None


def get_submission_directory(store: Store, submission_id: str) -> Path:
    """Return the directory in `store` for the record, code, shards and logs of `submission_id`."""
    return store.root / "submissions" / submission_id


def get_shard_path(submission_directory: Path, array_name: str, index: int) -> Path:
    """Return the path of the `Shard` record for task `index` of `array_name` in `submission_directory`."""
    return submission_directory / "shards" / f"{array_name}-{index}.json"


@dataclass(frozen=True)
class ShardTask:
    """One submitted shard. `queue_entry` is None if squeue does not list it, or was not queried."""

    job_name: str
    is_owner: bool
    """Whether the current user submitted it."""
    work_ids: tuple[str, ...]
    """The ids of its runs, or of its search."""
    job_id: str | None
    queue_entry: scheduler.QueueEntry | None
    shard_path: Path

    @property
    def is_active(self) -> bool:
        is_canceled = self.queue_entry and self.queue_entry.state == "COMPLETING" and self.cancel_marker_path.exists()
        return bool(self.queue_entry and self.queue_entry.is_live and not is_canceled)

    @property
    def cancel_marker_path(self) -> Path:
        return self.shard_path.with_suffix(".cancelled")

    @property
    def log_path(self) -> Path:
        return self.shard_path.parents[1] / "logs" / f"{self.job_id}_0_log.out"

    def read_exit_reason(self) -> str | None:
        """Return the cause of failure that the job recorded before it exited, or None if it recorded none."""
        path = self.shard_path.with_suffix(".verdict")
        return path.read_text(errors="replace") if path.exists() else None


def load_submissions(store: Store) -> list[Submission]:
    """Return the submissions in `store`, oldest first, skipping corrupt records with a warning.

    The runs of a skipped record may be queued again; claims prevent each from being executed twice.
    """
    records = []
    for path in sorted(store.root.glob(f"submissions/*/{SUBMISSION_FILE_NAME}")):
        try:
            records.append(read_record(Submission, path))
        except InputError:
            logging.getLogger(__name__).warning(
                "warning: %s is corrupt and is ignored. Use squeue and scancel for the SLURM jobs that it listed.", path
            )
    return list(filter(None, records))


def iterate_shard_tasks(store: Store, query_slurm: bool = True) -> Iterator[ShardTask]:
    """Yield every submitted shard in `store`, oldest first.

    SLURM is queried once if `query_slurm` is true and there is a submission. Raise `SchedulerError` if that fails.
    """
    submissions = load_submissions(store)
    job_names = {array.name for submission in submissions for array in submission.arrays}
    queue_entries = {
        (entry.name, entry.index): entry for entry in scheduler.query_queue(job_names if query_slurm else ())
    }
    for submission in submissions:
        for array in submission.arrays:
            for index, work_ids in enumerate(array.shards):
                entry = queue_entries.get((array.name, index))
                job_id = array.job_ids[index] if array.job_ids else entry.job_id if entry else None
                path = get_shard_path(get_submission_directory(store, submission.id), array.name, index)
                yield ShardTask(submission.job, submission.uid == os.getuid(), work_ids, job_id, entry, path)

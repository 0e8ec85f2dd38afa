"""Expanded jobs and searches, and their JSON files in the store."""

from collections.abc import Collection
from pathlib import Path
from typing import Literal, Self
from urllib.parse import quote

from pydantic import Field, JsonValue, model_validator

from porelab.core.files import write_atomically
from porelab.core.runs import Run
from porelab.core.settings import Record, Settings
from porelab.core.specs.base import Source
from porelab.core.storage.store import Store, read_record


class Resources(Settings):
    """A job's `[resources]` table. None of it enters a run id."""

    device: Literal["auto", "cpu"] = "auto"
    card: str | None = None
    hours: float | None = Field(None, gt=0)
    runs_per_gpu: int = Field(1, ge=1, le=32)
    cpus_per_run: int | None = Field(None, ge=1)
    max_parallel: int | None = Field(None, ge=1)
    gpus: int | None = Field(None, ge=1)
    nodes: int = Field(1, ge=1)


class Range(Settings):
    """A numeric interval in `[search.space]`."""

    low: int | float
    high: int | float
    log: bool = False

    @model_validator(mode="after")
    def _validate_bounds(self) -> Self:
        if self.low >= self.high or (self.log and self.low <= 0):
            raise ValueError(f"low must be below high, and above 0 on a log scale (low={self.low}, high={self.high}).")
        return self


class SearchSettings(Settings):
    """A job's `[search]` table."""

    trials: int = Field(ge=1, le=10_000)
    metric: Literal["f1", "segmentation_loss"] = "f1"
    grace_epochs: int = Field(3, ge=1)
    reduction: int = Field(3, ge=2)
    space: dict[str, Range | list[JsonValue]] = Field(min_length=1)

    @property
    def is_maximized(self) -> bool:
        return self.metric == "f1"


class Trial(Record):
    """One run of a search, and the sampled values that define it."""

    run: Run
    choices: dict[str, JsonValue]


class Search(Record):
    """A hyperparameter search with its inputs resolved."""

    id: str
    settings: SearchSettings
    base: dict[str, JsonValue]
    """The spec's settings that are not searched."""
    sources: dict[str, Source]
    corners: tuple[Run, ...]
    """`base` with each choice and bound in turn. They represent future trials in preflight checks and estimates."""

    @property
    def median_run(self) -> Run:
        """The run in `corners` with the median estimated work."""
        return sorted(self.corners, key=lambda run: run.work)[len(self.corners) // 2]

    def get_directory(self, store: Store) -> Path:
        """Return the directory in `store` that holds this search's trial files and claims."""
        return store.root / "searches" / self.id

    def load_trials(self, store: Store) -> list[Trial]:
        """Return the trials recorded in `store`, in order, up to `settings.trials`."""
        paths = sorted(self.get_directory(store).glob("trial-*.json"))[: self.settings.trials]
        return [trial for path in paths if (trial := read_record(Trial, path))]

    def count_remaining_trials(self, store: Store) -> int:
        """Return the number of trials that are not yet recorded in `store`."""
        return self.settings.trials - len(self.load_trials(store))


class Job(Record):
    """A job file expanded into its runs or its search."""

    name: str
    file_digest: str
    directory: Path | None = None
    """The job file's directory, against which its relative paths were resolved."""
    runs: tuple[Run, ...] = ()
    """Parents precede their children. Empty for a search, whose trials are created while it runs."""
    search: Search | None = None
    resources: Resources = Resources()
    notes: tuple[str, ...] = ()

    @property
    def run_count(self) -> int:
        return self.search.settings.trials if self.search else len(self.runs)

    def list_runs(self, store: Store) -> list[Run]:
        """Return the job's runs. For a search, these are the distinct runs of the trials recorded in `store`."""
        if self.search is None:
            return list(self.runs)
        return list({trial.run.id: trial.run for trial in self.search.load_trials(store)}.values())

    def list_missing_runs(self, store: Store) -> list[Run]:
        """Return the job's runs that are not done in `store`."""
        runs = self.list_runs(store)
        done_ids = store.list_done_ids(run.id for run in runs)
        return [run for run in runs if run.id not in done_ids]

    def list_claimable_directories(self, store: Store, failed_ids: Collection[str]) -> list[Path]:
        """Return the directories of the missing runs whose parents are done, except for `failed_ids`.

        A search is claimed as a unit, so it gives its own directory while it has such a run or a remaining trial.
        """
        missing_runs = self.list_missing_runs(store)
        missing_ids = {run.id for run in missing_runs}
        other_parent_ids = {parent_id for run in missing_runs for parent_id in run.parents} - missing_ids
        unfinished_ids = missing_ids | (other_parent_ids - store.list_done_ids(other_parent_ids))
        ready_directories = [
            store.get_run_directory(run.id).path
            for run in missing_runs
            if run.id not in failed_ids and unfinished_ids.isdisjoint(run.parents)
        ]
        if self.search and (ready_directories or self.search.count_remaining_trials(store)):
            return [self.search.get_directory(store)]
        return ready_directories

    def list_remaining_runs(self, store: Store) -> list[Run]:
        """Return the runs missing from `store`, and the search's `median_run` once for each remaining trial."""
        placeholder_runs = [self.search.median_run] * self.search.count_remaining_trials(store) if self.search else []
        return self.list_missing_runs(store) + placeholder_runs


def _get_job_path(store: Store, name: str) -> Path:
    return store.root / "jobs" / f"{quote(name, safe='')}.json"


def save_job(store: Store, job: Job) -> None:
    """Write `job` to `store`, replacing any job of the same name."""
    write_atomically(_get_job_path(store, job.name), job.model_dump_json(exclude_none=True))


def load_job(store: Store, name: str) -> Job | None:
    """Return the job saved in `store` under `name`, or None. Raise `InputError` if its file is corrupt."""
    return read_record(Job, _get_job_path(store, name)) if len(quote(name, safe="")) < 250 else None


def load_jobs(store: Store) -> list[Job]:
    """Return every job saved in `store`. Raise `InputError` if a file is corrupt."""
    return [job for path in sorted(store.root.glob("jobs/*.json")) if (job := read_record(Job, path))]

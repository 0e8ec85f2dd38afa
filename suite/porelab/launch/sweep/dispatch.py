"""Claims runs for Tune, and records the outcome of each trial."""

import os
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from porelab.core.runs import Run
from porelab.core.storage.run_warnings import read_warning
from porelab.core.storage.store import Failure, Progress, Store
from porelab.launch import claims
from porelab.launch.execute import mark_run_done
from porelab.launch.sweep.messages import SweepEvent, SweepRequest
from porelab.launch.sweep.run_queue import RunQueue
from porelab.launch.sweep.trial import TrialTask

MAX_LOST_WORKER_RETRIES = 2
QUEUE_POLL_INTERVAL_S = 2


@dataclass(frozen=True)
class WorkerSlots:
    """The number of concurrent runs, and the threads and the fraction of a GPU that each one gets."""

    count: int
    thread_count: int
    gpu_fraction: float


@dataclass
class ActiveRun:
    """A claimed run. `stopped_at` is set when a search stops it early."""

    run: Run
    claim: claims.Claim
    stopped_at: Progress | None = None


class Dispatcher:
    """Assigns the runs of `run_queue` to Tune trials, and reports each state change through `emit_event`.

    Once `shutdown_requested` is set, it starts no run, and stops each active run at its next checkpoint.
    """

    def __init__(
        self,
        request: SweepRequest,
        run_queue: RunQueue,
        slots: WorkerSlots,
        emit_event: Callable[[SweepEvent], None],
        shutdown_requested: threading.Event,
    ) -> None:
        self.request = request
        self.run_queue = run_queue
        self.slots = slots
        self.emit_event = emit_event
        self.shutdown_requested = shutdown_requested
        self.store = Store(request.store)
        self.active_runs: dict[str, ActiveRun] = {}
        self.lost_worker_counts: Counter[str] = Counter()
        self.next_poll_time = 0.0

    def claim_next_task(self, trial_id: str) -> TrialTask | None:
        """Claim a run for `trial_id` and return its task, or return None if no run can start now."""
        if self.shutdown_requested.is_set() or len(self.active_runs) >= self.slots.count:
            return None
        if self.active_runs and time.monotonic() < self.next_poll_time:
            return None
        if not (run := self.run_queue.claim_next_run(lambda run: self._try_claim(run, trial_id))):
            self.next_poll_time = time.monotonic() + QUEUE_POLL_INTERVAL_S
            return None
        self._emit_run_event("started", run)
        uses_gpu = self.slots.gpu_fraction and run.spec.needs_gpu and self.request.resources.device != "cpu"
        return TrialTask(
            run=run,
            store=self.request.store,
            claim_number=self.active_runs[trial_id].claim.number,
            origin=self.request.origin,
            device="cuda" if uses_gpu else "cpu",
            thread_count=self.slots.thread_count,
            gpu_fraction=self.slots.gpu_fraction,
            scratch_directory=self.request.scratch_directory,
        )

    def should_stop(self, trial_id: str, result: dict[str, Any]) -> bool:
        """Report `result`, which always directly follows a checkpoint, and return whether `trial_id` must stop."""
        if "progress" not in result:
            return False
        active_run = self.active_runs[trial_id]
        progress = Progress.model_validate_json(result["progress"])
        self._emit_run_event("progress", active_run.run, progress=progress)
        if self.run_queue.should_stop(active_run.run, progress):
            active_run.stopped_at = progress
        return bool(active_run.stopped_at) or self.shutdown_requested.is_set()

    def handle_completion(self, trial_id: str) -> None:
        """Release the claim of `trial_id`, which ended without an error, and report it as done, stopped or paused."""
        active_run = self.active_runs.pop(trial_id)
        run_directory = self.store.get_run_directory(active_run.run.id)
        if active_run.stopped_at:
            mark_run_done(active_run.run, run_directory, active_run.stopped_at, self.request.origin, stopped=True)
        self._release_claim(active_run)
        if run_directory.is_done:
            self.run_queue.record_run_end(active_run.run)
        kind = "stopped" if active_run.stopped_at else "done" if run_directory.is_done else "paused"
        self._emit_run_event(kind, active_run.run, text=read_warning(run_directory))

    def handle_error(self, trial_id: str, cause: str | None) -> None:
        """Record the failure of `trial_id`, and release its claim.

        A `cause` of None means that the worker was lost. The run may be valid, so it is retried up to
        `MAX_LOST_WORKER_RETRIES` times.
        """
        active_run = self.active_runs.pop(trial_id)
        run = active_run.run
        if cause is None:
            self.lost_worker_counts[run.id] += 1
        lost_count = self.lost_worker_counts[run.id]
        if cause is None and lost_count <= MAX_LOST_WORKER_RETRIES:
            self._emit_run_event("paused", run, text="its worker was lost; retrying")
            self.run_queue.requeue_run(run)
        else:
            lost_worker_cause = f"Its process died {lost_count} times, as happens when the job runs out of memory."
            self._record_failure(run, cause or lost_worker_cause)
            self.run_queue.record_run_end(run)
        self._release_claim(active_run)

    def touch_claims(self) -> None:
        """Update the modification time of each active claim, which is its heartbeat."""
        for active_run in self.active_runs.values():
            os.utime(active_run.claim.path)

    def _try_claim(self, run: Run, trial_id: str) -> bool:
        run_directory = self.store.get_run_directory(run.id)
        if not (claim := claims.acquire_claim(run_directory.path, self.request.owner)):
            return False
        if run_directory.is_done:  # The previous owner finished between the queue's check and this claim.
            claim.release_ownership()
            return False
        (run_directory.path / "failure.json").unlink(missing_ok=True)
        self.active_runs[trial_id] = ActiveRun(run, claim)
        return True

    def _record_failure(self, run: Run, cause: str) -> None:
        with suppress(OSError):  # If the disk is full, only the job's output reports the failure.
            self.store.get_run_directory(run.id).write_file(
                "failure.json", Failure(cause=cause, job_id=self.request.origin.job_id)
            )
        self._emit_run_event("failed", run, text=cause)

    def _release_claim(self, active_run: ActiveRun) -> None:
        active_run.claim.release_ownership()
        self.next_poll_time = 0.0

    def _emit_run_event(self, kind: Any, run: Run, **details: Any) -> None:
        self.emit_event(SweepEvent(kind=kind, run_id=run.id, label=run.label, **details))

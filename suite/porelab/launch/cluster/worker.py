"""The entry point of each SLURM job: execute one shard, and requeue it at the time limit or on preemption."""

import os
import shutil
import signal
import socket
import time
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import NoReturn

from porelab.core.files import write_atomically
from porelab.core.jobs import Job
from porelab.core.storage.run_state import read_failure
from porelab.core.storage.store import Store
from porelab.launch import scheduler
from porelab.launch.claims import ClaimOwner, find_live_owner
from porelab.launch.cluster.submissions import Shard
from porelab.launch.provenance import RunOrigin, compute_code_version, read_library_versions
from porelab.launch.sweep.allocation import detect_allocation
from porelab.launch.sweep.messages import SweepEvent, SweepRequest
from porelab.launch.sweep.private_ray import NodeAllocation
from porelab.launch.sweep.supervisor import SweepOutcome, run_worker_node, supervise_sweep


class SlurmSignalMonitor:
    """SLURM's signals: SIGUSR2 `warning_s` before the time limit, and SIGTERM on cancel, preemption or requeue."""

    def __init__(self, warning_s: int) -> None:
        # SLURM may send SIGUSR2 up to a minute early, and never late. Half of `warning_s` is reserved for requeueing.
        self.grace_period_s = warning_s / 2
        self.warning_time: float | None = None
        self.is_terminated = False
        signal.signal(signal.SIGTERM, self._handle_sigterm)
        signal.signal(signal.SIGCONT, signal.SIG_DFL)

    def _handle_sigterm(self, *_: object) -> None:
        self.is_terminated = True

    def poll_deadline(self) -> float | None:
        """Return the monotonic time by which the sweep must stop, or None if no signal has arrived."""
        if self.is_terminated:
            return 0.0
        if self.warning_time is None and signal.SIGUSR2 in signal.sigpending():
            self.warning_time = time.monotonic()
        return None if self.warning_time is None else self.warning_time + self.grace_period_s


def run_shard(shard_file: str) -> None:
    """Execute the `Shard` stored in `shard_file`. submitit calls this once on each node of the job.

    On failure, record the cause in the shard's .verdict file and raise `SystemExit(1)`.
    """
    shard_path = Path(shard_file)
    try:
        shard = Shard.model_validate_json(shard_path.read_bytes())
    except ValueError:
        _exit_with_failure(shard_path, f"{shard_path} is corrupt. Submit the job again.")
    signals, owner = SlurmSignalMonitor(shard.warning_s), ClaimOwner.from_current_process()
    assert owner.job
    shard_path.with_suffix(".verdict").unlink(missing_ok=True)
    node = detect_allocation(use_gpus=shard.gpus > 0)
    rendezvous_directory: Path | None = None
    if shard.resources.nodes > 1:
        rendezvous_directory = shard_path.with_name(f"meeting-{owner.job.job_id}-{owner.job.restarts}")
        node = node.model_copy(update={"address": socket.gethostbyname(socket.gethostname())})
    local_disk = os.path.expandvars(shard.local_disk or "")
    scratch_directory = (
        Path(local_disk, f"porelab-{owner.job.job_id}") if local_disk and Path(local_disk).is_dir() else None
    )
    if local_disk and not scratch_directory:
        _log_message(f"local_disk {local_disk} is not a directory on this node, so the data is read from the store.")
    try:
        if scratch_directory:
            scratch_directory.mkdir(mode=0o700, exist_ok=True)
        if rendezvous_directory and os.environ["SLURM_PROCID"] != "0":
            exit_reason = run_worker_node(
                rendezvous_directory,
                node,
                lambda: signals.is_terminated or rendezvous_directory.with_suffix(".over").exists(),
            )
        else:
            if rendezvous_directory:
                rendezvous_directory.mkdir(mode=0o700)
            exit_reason = _find_startup_error(shard, owner.job, node) or _execute_shard(
                shard, owner, node, signals, scratch_directory, rendezvous_directory
            )
    finally:
        if scratch_directory:
            shutil.rmtree(scratch_directory, ignore_errors=True)
        if rendezvous_directory and os.environ["SLURM_PROCID"] == "0":
            rendezvous_directory.with_suffix(".over").touch()
            shutil.rmtree(rendezvous_directory, ignore_errors=True)
    if exit_reason:
        _exit_with_failure(shard_path, exit_reason)


def _exit_with_failure(shard_path: Path, exit_reason: str) -> NoReturn:
    _log_message(exit_reason)
    with suppress(OSError):
        write_atomically(shard_path.with_suffix(".verdict"), exit_reason)
    raise SystemExit(1)


def _find_startup_error(shard: Shard, attempt: scheduler.JobAttempt, node: NodeAllocation) -> str | None:
    """Return why this `attempt` must not execute `shard` on `node`, or None."""
    # Only the source digest is compared: the submitted copy is unchanged even if a newer release is now installed.
    if compute_code_version().partition("+")[2] != shard.code_version.partition("+")[2]:
        return "porelab's code changed after the job was submitted. Submit it again."
    installed_versions = read_library_versions()
    version_changes = [
        f"{name} {version} is now {installed_versions.get(name, 'absent')}"
        for name, version in shard.libraries.items()
        if installed_versions.get(name) != version
    ]
    if version_changes:
        return f"Libraries changed after the job was submitted ({', '.join(version_changes)}). Submit it again."
    if attempt.restarts > shard.max_requeues:
        return (
            f"The job was restarted {attempt.restarts} times, and max_requeues is "
            f"{shard.max_requeues}. Submit it again to resume."
        )
    if shard.gpus and not node.gpus:
        return "The job requested a GPU, but SLURM made none visible. Check `gres` under [cards] in the site file."
    return None


def _execute_shard(
    shard: Shard,
    owner: ClaimOwner,
    node: NodeAllocation,
    signals: SlurmSignalMonitor,
    scratch_directory: Path | None,
    rendezvous_directory: Path | None,
) -> str | None:
    """Supervise the sweep of `shard`, and requeue if needed. Return why the job must exit as a failure, or None."""
    assert owner.job
    store, job_id = Store(shard.store), owner.job.job_id
    job = Job(name="", file_digest="", runs=shard.runs, search=shard.search)
    previous_failures = {
        run.id: failure
        for run in job.list_missing_runs(store)
        if (failure := read_failure(store.get_run_directory(run.id)))
    }
    failure_causes = {
        run_id: failure.cause for run_id, failure in previous_failures.items() if failure.job_id == job_id
    }
    request = SweepRequest(
        store=shard.store,
        runs=shard.runs,
        search=shard.search,
        failed_run_ids=frozenset(failure_causes),
        owner=owner,
        origin=RunOrigin(hardware=shard.hardware, job_id=job_id),
        resources=shard.resources,
        node=node,
        cpu_thread_count=shard.resources.cpus_per_run or 1,
        cpu_slot_count=shard.slots,
        scratch_directory=scratch_directory,
        rendezvous_directory=rendezvous_directory,
    )
    outcome = (
        supervise_sweep(request, _log_event, signals.poll_deadline)
        if job.list_claimable_directories(store, failure_causes)
        else SweepOutcome()
    )
    failure_causes |= outcome.failure_causes
    if outcome.fatal_error:
        return outcome.fatal_error

    remaining_directories = job.list_claimable_directories(store, failure_causes)
    if signals.is_terminated and remaining_directories:
        if owner.job.restarts < shard.max_requeues and scheduler.is_in_grace_time():
            with suppress(scheduler.SchedulerError):
                scheduler.requeue_current_task()
        return "SLURM terminated the job: it was cancelled or preempted, or it reached its time limit."
    if signals.warning_time is not None and not all(map(find_live_owner, remaining_directories)):
        return _requeue_at_time_limit(shard, owner.job, outcome, signals)
    if failure_causes:
        return f"{len(failure_causes)} of this job's runs failed. First cause: {next(iter(failure_causes.values()))}"
    if remaining_directories:
        _log_message(f"{len(remaining_directories)} runs are claimed by other jobs, which will finish them.")
    elif job.list_missing_runs(store):
        return "Some runs could not start, because their parents are not done. Submit the job again."
    return None


def _requeue_at_time_limit(
    shard: Shard, attempt: scheduler.JobAttempt, outcome: SweepOutcome, signals: SlurmSignalMonitor
) -> str | None:
    """Requeue the current SLURM task. Return why it was not requeued, or None."""
    if not outcome.progress_count:
        return "The time limit was reached before any progress, so the job is not requeued. Increase resources.hours."
    if attempt.restarts >= shard.max_requeues:
        return (
            f"The time limit was reached, and all {shard.max_requeues} requeues are used. "
            "Submit the job again to resume."
        )
    _log_message("The time limit is near. Progress is saved; requeueing.")
    try:
        scheduler.requeue_current_task()
    except scheduler.SchedulerError as error:
        if not signals.is_terminated:
            return f"The time limit was reached, and {error}. Submit the job again to resume."
    return None


def _log_event(event: SweepEvent) -> None:
    if event.kind != "progress":
        _log_message(str(event))


def _log_message(message: str) -> None:
    with suppress(OSError):  # The log shares its disk with the store.
        print(f"{datetime.now():%Y-%m-%d %H:%M:%S} {message}", flush=True)

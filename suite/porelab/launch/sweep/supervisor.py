"""Runs a sweep in a child process, restarts Ray if it crashes or hangs, and leaves no process running.

The child is always stopped by a kill. That is safe because every write is atomic, and it works even if Ray itself
is unresponsive.
"""

import queue
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from porelab.core.storage.store import Store, read_record
from porelab.launch.claims import HEARTBEAT_INTERVAL_S, acquire_claim, find_latest_claim, release_claim_if_owned
from porelab.launch.sweep.messages import HEAD_ADDRESS_FILE, SHUTDOWN_COMMAND, HeadAddress, SweepEvent, SweepRequest
from porelab.launch.sweep.private_ray import RAYLET_LOG, NodeAllocation, RayProcess

DRIVER_ARGUMENTS = ["-m", "porelab.launch.sweep.driver"]
MAX_FAILED_STARTS = 3
STARTUP_TIMEOUT_S = 600
EVENT_TIMEOUT_S = 120
POLL_INTERVAL_S = 0.1

DeadlineGetter = Callable[[], float | None]
"""Returns None while the sweep may continue, and then the monotonic time by which it must have stopped."""


@dataclass
class SweepOutcome:
    """The result of `supervise_sweep`, accumulated over all restarts. `failure_causes` is keyed by run id."""

    failure_causes: dict[str, str] = field(default_factory=dict)
    progress_count: int = 0
    """The number of checkpoints written plus the number of runs that ended."""
    fatal_error: str | None = None
    """Why the sweep as a whole could not continue."""


def supervise_sweep(
    request: SweepRequest, on_event: Callable[[SweepEvent], None], get_deadline: DeadlineGetter = lambda: None
) -> SweepOutcome:
    """Execute the runs of `request` that no other process holds, and pass each event to `on_event`.

    Return when they have ended, when `get_deadline` requires a stop, or after `MAX_FAILED_STARTS` consecutive
    failures of Ray without progress.
    """
    outcome = SweepOutcome()
    search_directory = request.search.get_directory(Store(request.store)) if request.search else None
    if search_directory and not acquire_claim(search_directory, request.owner):
        return outcome
    try:
        failed_start_count = 0
        while get_deadline() is None:
            previous_progress_count = outcome.progress_count
            failed_run_ids = request.failed_run_ids.union(outcome.failure_causes)
            attempt_request = request.model_copy(update={"failed_run_ids": failed_run_ids})
            error_message = _run_driver(attempt_request, outcome, on_event, get_deadline, search_directory)
            if not error_message:
                break
            failed_start_count = 1 if outcome.progress_count > previous_progress_count else failed_start_count + 1
            if failed_start_count == MAX_FAILED_STARTS:
                outcome.fatal_error = (
                    f"The sweep failed {failed_start_count} times in a row without progress: {error_message}"
                )
                break
            on_event(SweepEvent(kind="note", text=f"Restarting Ray after: {error_message}"))
    finally:
        if search_directory:
            release_claim_if_owned(search_directory, request.owner)
    return outcome


def _run_driver(
    request: SweepRequest,
    outcome: SweepOutcome,
    on_event: Callable[[SweepEvent], None],
    get_deadline: DeadlineGetter,
    search_directory: Path | None,
) -> str | None:
    """Run one driver process and update `outcome`. Return an error message, or None if it ended as intended."""
    active_runs: dict[str, SweepEvent] = {}
    try:
        with RayProcess([*DRIVER_ARGUMENTS, "sweep"]) as driver:
            events = _start_event_reader(driver)
            driver.send_line(request.model_dump_json())
            event_deadline = time.monotonic() + STARTUP_TIMEOUT_S
            next_heartbeat_time = 0.0
            is_shutdown_sent = False
            while True:
                now = time.monotonic()
                deadline = get_deadline()
                if deadline is not None and (now >= deadline or not active_runs):
                    return None
                if deadline is not None and not is_shutdown_sent:
                    driver.send_line(SHUTDOWN_COMMAND)
                    is_shutdown_sent = True
                if search_directory and now > next_heartbeat_time:
                    find_latest_claim(search_directory).path.touch()
                    next_heartbeat_time = now + HEARTBEAT_INTERVAL_S
                try:
                    event = events.get(timeout=POLL_INTERVAL_S)
                except queue.Empty:
                    if now > event_deadline:
                        log_tail = driver.read_log_tail(RAYLET_LOG)
                        return f"Ray stopped responding, or could not start a worker. {log_tail}"
                    continue
                event_deadline = time.monotonic() + EVENT_TIMEOUT_S
                if event is None or event.kind == "error":
                    if get_deadline() is not None:
                        return None
                    return event.text if event else _describe_driver_exit(driver)
                if event.kind == "finished":
                    return None
                if event.kind != "heartbeat":
                    _record_event(event, active_runs, outcome)
                    on_event(event)
    finally:
        for event in active_runs.values():
            release_claim_if_owned(Store(request.store).get_run_directory(event.run_id).path, request.owner)
            on_event(SweepEvent(kind="paused", run_id=event.run_id, label=event.label))


def _describe_driver_exit(driver: RayProcess) -> str:
    exit_code = driver.process.wait()
    if exit_code < 0:
        return f"The driver was killed by signal {-exit_code}."
    return f"The driver exited: {driver.read_log_tail()}"


def _record_event(event: SweepEvent, active_runs: dict[str, SweepEvent], outcome: SweepOutcome) -> None:
    if event.kind == "started":
        active_runs[event.run_id] = event
    elif event.progress:
        if event.progress.step > event.progress.resumed_from:
            outcome.progress_count += 1
    else:
        active_runs.pop(event.run_id, None)
        if event.kind != "paused":
            outcome.progress_count += 1
        if event.kind == "failed":
            outcome.failure_causes[event.run_id] = event.text


def _start_event_reader(driver: RayProcess) -> queue.SimpleQueue[SweepEvent | None]:
    """Return a queue that a thread fills with the events of `driver`, followed by None when its output ends."""
    events: queue.SimpleQueue[SweepEvent | None] = queue.SimpleQueue()

    def read_events() -> None:
        try:
            for line in driver.process.stdout or ():
                events.put(SweepEvent.model_validate_json(line))
        except ValueError:
            pass  # The driver was killed while writing a line.
        events.put(None)

    threading.Thread(target=read_events, daemon=True).start()
    return events


def run_worker_node(rendezvous_directory: Path, node: NodeAllocation, should_exit: Callable[[], bool]) -> str | None:
    """Join `node` to the head whose address is in `rendezvous_directory`, and rejoin after each restart of the head.

    Return None once `should_exit` is true, or an error message if Ray fails repeatedly on this node.
    """

    def read_head_address() -> HeadAddress | None:
        return None if should_exit() else read_record(HeadAddress, rendezvous_directory / HEAD_ADDRESS_FILE)

    failure_counts: Counter[HeadAddress] = Counter()
    while not should_exit():
        if head_address := read_head_address():
            with RayProcess([*DRIVER_ARGUMENTS, "join", head_address.head], head_address.token) as worker:
                worker.send_line(node.model_dump_json())
                while worker.process.poll() is None and read_head_address() == head_address:
                    time.sleep(0.5)
                if read_head_address() == head_address:
                    failure_counts[head_address] += 1
                if failure_counts[head_address] == MAX_FAILED_STARTS:
                    return f"Ray exited {MAX_FAILED_STARTS} times on the node {node.address}: {worker.read_log_tail()}"
        time.sleep(0.5)
    return None

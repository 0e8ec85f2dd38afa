"""Runs one Tune experiment over the missing runs. Tune only schedules; all persistent state is in the store."""

import os
import pickle
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import ray
from ray import tune
from ray.tune.experiment import Trial as TuneTrial

from porelab.core.files import make_temporary_path
from porelab.core.storage.store import Store
from porelab.launch.claims import HEARTBEAT_INTERVAL_S
from porelab.launch.sweep.dispatch import Dispatcher, WorkerSlots
from porelab.launch.sweep.messages import HEAD_ADDRESS_FILE, HeadAddress, SweepEvent, SweepRequest
from porelab.launch.sweep.private_ray import require_private_directory, start_ray
from porelab.launch.sweep.run_queue import RunQueue
from porelab.launch.sweep.trial import RunFailedError, RunTrainable

HEALTH_CHECK_INTERVAL_S = 1
NODE_JOIN_TIMEOUT_S = 90
CRITICAL_PROCESS_NAMES = ("raylet", "gcs_server")


def run_sweep(
    request: SweepRequest, emit_event: Callable[[SweepEvent], None], shutdown_requested: threading.Event
) -> None:
    """Start Ray and execute `request`, reporting through `emit_event`. It must be called inside a `RayProcess`.

    Setting `shutdown_requested` stops each run at its next checkpoint. Raise `RuntimeError` if a node fails to join.
    """
    private_directory = require_private_directory()
    address = start_ray(request.node)
    if request.rendezvous_directory:
        _wait_for_nodes(request, HeadAddress(head=address, token=(private_directory / "token").read_text()), emit_event)
    slots = _compute_slots(request)
    dispatcher = Dispatcher(request, _build_run_queue(request), slots, emit_event, shutdown_requested)
    os.environ |= {
        "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
        "TUNE_MAX_PENDING_TRIALS_PG": str(slots.count),
        "TUNE_GLOBAL_CHECKPOINT_S": "1000000000",
    }
    tune.Tuner(
        tune.with_resources(RunTrainable, {"cpu": slots.thread_count, "gpu": slots.gpu_fraction}),
        tune_config=tune.TuneConfig(
            search_alg=_TaskSearcher(dispatcher),
            num_samples=-1,
            reuse_actors=True,
            trial_dirname_creator=lambda trial: trial.trial_id,
        ),
        run_config=tune.RunConfig(
            storage_path=str((request.rendezvous_directory or private_directory) / "tune"),
            stop=_TrialStopper(dispatcher),
            callbacks=[_MonitorCallback(dispatcher)],
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            verbose=0,
        ),
    ).fit()


def _build_run_queue(request: SweepRequest) -> RunQueue:
    if request.search:
        from porelab.launch.sweep.search import SearchQueue

        return SearchQueue(Store(request.store), request.search, request.failed_run_ids)
    return RunQueue(Store(request.store), (run for run in request.runs if run.id not in request.failed_run_ids))


def _compute_slots(request: SweepRequest) -> WorkerSlots:
    cluster_resources = ray.cluster_resources()
    cpu_count = int(cluster_resources["CPU"])
    gpu_count = int(cluster_resources.get("GPU", 0))
    if gpu_count and (request.search or any(run.spec.needs_gpu for run in request.runs)):
        runs_per_gpu = request.resources.runs_per_gpu
        slot_count = min(gpu_count * runs_per_gpu, cpu_count)
        # Ray's resource precision is 1e-4, and fractions that were rounded up would exceed one GPU.
        return WorkerSlots(slot_count, cpu_count // slot_count, int(1e4 / runs_per_gpu) / 1e4)
    return WorkerSlots(request.cpu_slot_count, request.cpu_thread_count, 0)


def _wait_for_nodes(request: SweepRequest, head_address: HeadAddress, emit_event: Callable[[SweepEvent], None]) -> None:
    """Publish `head_address` in the rendezvous directory, and block until all requested nodes have joined."""
    assert request.rendezvous_directory
    temporary_path = make_temporary_path(request.rendezvous_directory / HEAD_ADDRESS_FILE)
    temporary_path.touch(mode=0o600)
    temporary_path.write_text(head_address.model_dump_json())
    temporary_path.replace(request.rendezvous_directory / HEAD_ADDRESS_FILE)
    deadline = time.monotonic() + NODE_JOIN_TIMEOUT_S
    while (joined_count := sum(node["Alive"] for node in ray.nodes())) < request.resources.nodes:
        if time.monotonic() > deadline:
            raise RuntimeError(
                f"Only {joined_count} of {request.resources.nodes} nodes joined within {NODE_JOIN_TIMEOUT_S} s."
            )
        emit_event(SweepEvent(kind="heartbeat"))
        time.sleep(0.5)


class _StatelessComponent:
    """A Tune component that pickles as an empty object, because porelab never reads Tune's snapshot."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        super().__init__()
        self.dispatcher = dispatcher

    def __reduce__(self) -> tuple[Any, ...]:
        return object, ()

    def __deepcopy__(self, memo: Any) -> "_StatelessComponent":
        return self


class _TaskSearcher(_StatelessComponent, tune.search.Searcher):
    def suggest(self, trial_id: str) -> Any:
        if task := self.dispatcher.claim_next_task(trial_id):
            return {"task": task.model_dump_json()}
        if self.dispatcher.active_runs:
            return None
        self.dispatcher.emit_event(SweepEvent(kind="finished"))
        return self.FINISHED

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """`_MonitorCallback` handles this, because only a callback has access to the error."""


class _TrialStopper(_StatelessComponent, tune.Stopper):
    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return self.dispatcher.should_stop(trial_id, result)

    def stop_all(self) -> bool:
        return False


class _MonitorCallback(_StatelessComponent, tune.Callback):
    """Passes trial outcomes to the dispatcher, and acts as the watchdog.

    With a dead raylet, or workers that cannot start, Tune would otherwise wait until the time limit.
    """

    def __init__(self, dispatcher: Dispatcher) -> None:
        super().__init__(dispatcher)
        self.critical_processes = {
            child.name(): child for child in psutil.Process().children() if child.name() in CRITICAL_PROCESS_NAMES
        }
        self.last_health_check_time = self.last_heartbeat_time = time.monotonic()

    def on_step_end(self, iteration: int, trials: list[TuneTrial], **info: Any) -> None:
        now = time.monotonic()
        if now - self.last_health_check_time > HEALTH_CHECK_INTERVAL_S:
            self.last_health_check_time = now
            self._exit_if_ray_died()
            if any(trial.status == TuneTrial.RUNNING for trial in trials):
                self.dispatcher.emit_event(SweepEvent(kind="heartbeat"))
        if now - self.last_heartbeat_time > HEARTBEAT_INTERVAL_S:
            self.last_heartbeat_time = now
            self.dispatcher.touch_claims()

    def on_trial_complete(self, iteration: int, trials: list[TuneTrial], trial: TuneTrial, **info: Any) -> None:
        self.dispatcher.handle_completion(trial.trial_id)

    def on_trial_error(self, iteration: int, trials: list[TuneTrial], trial: TuneTrial, **info: Any) -> None:
        self._exit_if_ray_died()
        # `get_pickled_error` reads from Tune's storage, to which this file has not been copied yet.
        error = trial.pickled_error_file and pickle.loads(Path(trial.pickled_error_file).read_bytes())
        cause = getattr(error, "cause", None)
        self.dispatcher.handle_error(trial.trial_id, str(cause) if isinstance(cause, RunFailedError) else None)

    def _exit_if_ray_died(self) -> None:
        dead_names = [
            name
            for name, process in self.critical_processes.items()
            if not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
        ]
        if not dead_names:
            local_node_id = ray.get_runtime_context().get_node_id()
            dead_names = ["raylet" for node in ray.nodes() if node["NodeID"] == local_node_id and not node["Alive"]]
        if dead_names:
            self.dispatcher.emit_event(SweepEvent(kind="error", text=f"Ray's {dead_names[0]} has died."))
            os._exit(1)

"""Executes a run as a Tune trial. One actor executes many runs, and keeps its imports and compiled code.

User code never executes in the actor: each such run gets a separate process.
"""

import os
from collections.abc import Generator
from pathlib import Path
from typing import Any

import ray
from ray import tune

from porelab.core.context import Device, RunContext
from porelab.core.errors import InputError
from porelab.core.runs import Run
from porelab.core.settings import Record
from porelab.core.storage.store import Failure, Progress, RunDirectory, Store
from porelab.launch.claims import Claim
from porelab.launch.execute import execute_reporting_failure, executes_user_code
from porelab.launch.isolation import ForkServer
from porelab.launch.provenance import RunOrigin
from porelab.launch.sweep.private_ray import USER_HOME_VARIABLE
from porelab.launch.sweep.process_state import release_gpu_memory, restore_process_state


class TrialTask(Record):
    """The input of one trial: a claimed run, and the resources to execute it with."""

    run: Run
    store: Path
    claim_number: int
    origin: RunOrigin
    device: Device
    thread_count: int
    gpu_fraction: float
    scratch_directory: Path | None


class RunFailedError(Exception):
    """A failed run. It is raised, not returned, so that Tune discards the actor, which a CUDA error makes unusable."""


class RunTrainable(tune.Trainable):
    """Executes the `TrialTask` in `config["task"]`. Each `step` advances the run to its next checkpoint."""

    steps: Generator[Progress | Failure] | None = None
    fork_server: ForkServer | None = None

    def setup(self, config: dict[str, Any]) -> None:
        os.environ["HOME"] = os.environ[USER_HOME_VARIABLE]
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.cleanup()
        task = TrialTask.model_validate_json(new_config["task"])
        store = Store(task.store)
        claim = Claim(store.get_run_directory(task.run.id).path, task.claim_number)
        run_directory = RunDirectory(claim.directory, fence_path=claim.successor.path)
        context = RunContext(
            store, run_directory, task.device, task.thread_count, task.gpu_fraction, task.scratch_directory
        )
        self.steps = self._execute_task(task, context)
        return True

    def step(self) -> dict[str, Any]:
        assert self.steps
        progress = next(self.steps, None)
        if isinstance(progress, Failure):
            self.cleanup()
            raise RunFailedError(progress.cause)
        return {"progress": progress.model_dump_json()} if progress else {"done": True}

    def cleanup(self) -> None:
        if self.steps:
            self.steps.close()

    def _execute_task(self, task: TrialTask, context: RunContext) -> Generator[Progress | Failure]:
        arguments = (task.run, context, task.origin, task.claim_number)
        try:
            needs_isolation = executes_user_code(task.run, context.store)
        except InputError as error:
            raise RunFailedError(str(error)) from None
        if not needs_isolation:
            with restore_process_state():
                yield from execute_reporting_failure(*arguments)
            return
        release_gpu_memory()
        if not self.fork_server:
            # With RAY_ADDRESS, `ray.init()` in user code joins this job's Ray instead of starting an unguarded one.
            self.fork_server = ForkServer(os.environ | {"RAY_ADDRESS": ray.get_runtime_context().gcs_address})
        yield from self.fork_server.iterate_call(execute_reporting_failure, *arguments)

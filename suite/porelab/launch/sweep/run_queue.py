"""The queue that selects the next run of a grid."""

from collections import deque
from collections.abc import Callable, Iterable

from porelab.core.runs import Run
from porelab.core.storage.store import Progress, Store


class RunQueue:
    """A FIFO queue of `runs`. A run whose parents are not done, or that another process holds, is retried later."""

    def __init__(self, store: Store, runs: Iterable[Run]) -> None:
        self.store = store
        self.pending_runs = deque(runs)

    def claim_next_run(self, try_claim: Callable[[Run], bool]) -> Run | None:
        """Return the first run whose parents are done and for which `try_claim` succeeds, or None."""
        for _ in range(len(self.pending_runs)):
            run = self.pending_runs.popleft()
            if self.store.get_run_directory(run.id).is_done:
                self.record_run_end(run)
            elif all(self.store.get_run_directory(parent_id).is_done for parent_id in run.parents) and try_claim(run):
                return run
            else:
                self.pending_runs.append(run)
        return None

    def requeue_run(self, run: Run) -> None:
        """Put `run` at the front of the queue."""
        self.pending_runs.appendleft(run)

    def should_stop(self, run: Run, progress: Progress) -> bool:
        """Return whether to stop `run` early at `progress`. The runs of a grid are never stopped early."""
        return False

    def record_run_end(self, run: Run) -> None:
        """Record that `run` is done or has failed. Only a search uses this."""

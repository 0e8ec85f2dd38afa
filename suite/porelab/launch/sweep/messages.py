"""The messages between the supervisor and the Tune driver. Each record is sent as one line of JSON."""

from pathlib import Path
from typing import Literal

from porelab.core.jobs import Resources, Search
from porelab.core.runs import Run
from porelab.core.settings import Record
from porelab.core.storage.store import Progress
from porelab.launch.claims import ClaimOwner
from porelab.launch.provenance import RunOrigin
from porelab.launch.sweep.private_ray import NodeAllocation

SHUTDOWN_COMMAND = "shutdown"
HEAD_ADDRESS_FILE = "invitation.json"


class SweepRequest(Record):
    """The runs or the search that the driver must execute, and the resources that it may use."""

    store: Path
    runs: tuple[Run, ...]
    search: Search | None
    failed_run_ids: frozenset[str] = frozenset()
    """Runs that have already failed in this job."""
    owner: ClaimOwner
    origin: RunOrigin
    resources: Resources
    node: NodeAllocation
    cpu_thread_count: int
    """The thread count of a run without a GPU slot. CPU results depend on it, so it is constant within a job."""
    cpu_slot_count: int
    scratch_directory: Path | None = None
    rendezvous_directory: Path | None = None
    """For a multi-node Ray cluster: the shared directory to which the head node writes its address."""


class HeadAddress(Record):
    """The address and the authentication token that a worker node needs to join the head node."""

    head: str
    token: str


class SweepEvent(Record):
    """A state change of a run or of the sweep."""

    kind: Literal[
        "heartbeat", "started", "progress", "done", "stopped", "failed", "paused", "note", "finished", "error"
    ]
    """The supervisor consumes "heartbeat", "finished" and "error", which describe the driver and not a run."""
    run_id: str = ""
    label: str = ""
    text: str = ""
    progress: Progress | None = None

    def __str__(self) -> str:
        subject = f"{self.kind:8} {self.run_id}  {self.label}" if self.run_id else ""
        return ": ".join(filter(None, [subject, self.text]))

"""Exclusive claims on run and search directories. Locks are unreliable on Lustre and NFS; hard links are atomic.

The claims on a directory are numbered files, and the highest number is the current claim. The first process to link
the next number acquires the directory, and that file also fences off the previous owner. A release truncates the
file, which needs no free disk space.
"""

import os
import re
import socket
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

import psutil
from pydantic import Field

from porelab.core.files import make_temporary_path
from porelab.core.settings import Record
from porelab.launch import scheduler

HEARTBEAT_INTERVAL_S = 30
HEARTBEAT_TIMEOUT_S = 600
CLAIM_NAME_PREFIX = "claim-"
CLAIM_NAME_PATTERN = re.compile(rf"{CLAIM_NAME_PREFIX}([1-9][0-9]*)")


class ClaimOwner(Record):
    """The content of a claim file. `started`, the process's creation time, detects a reused `pid`."""

    token: str
    host: str
    pid: int = Field(gt=0, lt=2**31)
    started: float
    job: scheduler.JobAttempt | None = None

    @classmethod
    def from_current_process(cls) -> "ClaimOwner":
        """Return an owner for this process, with a new random token."""
        started = psutil.Process().create_time()
        job = scheduler.get_current_attempt()
        return cls(token=uuid.uuid4().hex, host=socket.gethostname(), pid=os.getpid(), started=started, job=job)

    def __str__(self) -> str:
        return f"SLURM job {self.job.job_id}" if self.job else f"process {self.pid} on {self.host}"


@dataclass(frozen=True)
class Claim:
    """One claim file in `directory`. The `number` 0 means that the directory was never claimed."""

    directory: Path
    number: int

    @property
    def path(self) -> Path:
        return self.directory / f"{CLAIM_NAME_PREFIX}{self.number}"

    @property
    def successor(self) -> "Claim":
        return Claim(self.directory, self.number + 1)

    def read_owner(self) -> ClaimOwner | None:
        """Return the owner, or None if the claim is released or corrupt.

        Either can be taken over safely, because the successor file is a fence.
        """
        try:
            return ClaimOwner.model_validate_json(self.path.read_bytes()) if self.number else None
        except (ValueError, FileNotFoundError, IsADirectoryError):
            return None

    def release_ownership(self) -> None:
        os.truncate(self.path, 0)


def find_latest_claim(directory: Path) -> Claim:
    """Return the claim with the highest number in `directory`, which need not exist."""
    names = os.listdir(directory) if directory.is_dir() else []  # noqa: PTH208 (names alone are faster)
    numbers = (int(match[1]) for match in map(CLAIM_NAME_PATTERN.fullmatch, names) if match)
    return Claim(directory, max(numbers, default=0))


def find_live_owner(directory: Path) -> ClaimOwner | None:
    """Return the owner of the latest claim on `directory`, or None if it has no owner that is alive."""
    return _read_live_owner(find_latest_claim(directory))


def acquire_claim(directory: Path, owner: ClaimOwner) -> Claim | None:
    """Claim `directory` for `owner`. Return None if another live owner holds it or acquires it first."""
    latest_claim = find_latest_claim(directory)
    if (current_owner := _read_live_owner(latest_claim)) and current_owner != owner:
        return None
    claim = latest_claim.successor
    directory.mkdir(parents=True, exist_ok=True)
    temporary_path = make_temporary_path(claim.path)
    try:
        temporary_path.write_text(owner.model_dump_json())
        os.link(temporary_path, claim.path)
    except FileNotFoundError:  # The process that won the claim has deleted the temporary file.
        return None
    except FileExistsError:
        # NFS may retransmit a link request that succeeded, and then report this error.
        return claim if claim.read_owner() == owner else None
    finally:
        temporary_path.unlink(missing_ok=True)
    return claim


def release_claim_if_owned(directory: Path, owner: ClaimOwner) -> None:
    """Release the latest claim on `directory` if it belongs to `owner`."""
    if (claim := find_latest_claim(directory)).read_owner() == owner:
        claim.release_ownership()


def _read_live_owner(claim: Claim) -> ClaimOwner | None:
    if not (owner := claim.read_owner()):
        return None
    if owner.job in (None, scheduler.get_current_attempt()) and owner.host == socket.gethostname():
        return owner if _is_process_alive(owner) else None
    if owner.job and scheduler.has_attempt_ended(owner.job):
        return None
    # A process on another host cannot be queried, but it touches its claim files as a heartbeat.
    return owner if time.time() - claim.path.stat().st_mtime < HEARTBEAT_TIMEOUT_S else None


def _is_process_alive(owner: ClaimOwner) -> bool:
    try:
        process = psutil.Process(owner.pid)
        return abs(process.create_time() - owner.started) < 2 and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False

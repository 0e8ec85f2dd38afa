"""A run's checkpoints: the latest, and the previous one as a fallback if the latest is corrupt."""

import io
import logging
from typing import Any

import torch

from porelab.core.checksums import append_zip_checksum, is_zip_intact
from porelab.core.storage.store import RunDirectory


def save_checkpoint(run_directory: RunDirectory, checkpoint: dict[str, Any]) -> None:
    """Write `checkpoint`, with a checksum, as the latest checkpoint in `run_directory`."""
    archive = io.BytesIO()
    torch.save(checkpoint, archive)
    run_directory.write_checkpoint(append_zip_checksum(archive.getvalue()))


def load_checkpoint(run_directory: RunDirectory) -> dict[str, Any] | None:
    """Return the latest intact checkpoint in `run_directory`, or None. Delete any newer, corrupt one."""
    for path in filter(lambda path: path.exists(), run_directory.checkpoint_paths):
        content = path.read_bytes()
        if is_zip_intact(content):
            checkpoint: dict[str, Any] = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
            return checkpoint
        logging.getLogger(__name__).warning(
            "%s is corrupt. The run resumes from the previous checkpoint, or from step 0 if none is intact.", path
        )
        # Otherwise the next save would rotate the corrupt file over the intact one.
        run_directory.validate_claim()
        path.unlink()
    return None

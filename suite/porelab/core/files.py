"""Atomic file writes, also on Lustre and NFS, and the hash functions behind run ids and caches."""

import hashlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

TEMPORARY_PATTERN = ".*.tmp"
DIGEST_LENGTH = 32


def make_temporary_path(path: Path) -> Path:
    """Return a unique path that matches `TEMPORARY_PATTERN`, in the same directory as `path`."""
    # Not `tempfile`: its mode 0600 would make the file unreadable for other users of a shared store.
    return path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")


@contextmanager
def open_atomically(path: Path, before_rename: Callable[[], None] = lambda: None) -> Iterator[BinaryIO]:
    """Yield a binary file that replaces `path` if the block succeeds, creating parent directories as needed.

    `before_rename` is called after the content is synced. If it raises, `path` is not replaced.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = make_temporary_path(path)
    try:
        with temporary_path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        before_rename()
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_atomically(path: Path, content: str | bytes) -> None:
    """Replace the file at `path` with `content`. A string is encoded as UTF-8."""
    with open_atomically(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def copy_atomically(source: Path, target: Path) -> None:
    """Replace the file `target` with a copy of `source`."""
    with source.open("rb") as source_file, open_atomically(target) as file:
        shutil.copyfileobj(source_file, file, 2**24)


def hash_file(path: Path) -> str:
    """Return the first `DIGEST_LENGTH` hex digits of the SHA-256 of the file at `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:DIGEST_LENGTH]


def hash_content(content: bytes) -> str:
    """Return the digest that `hash_file` gives for a file with this `content`."""
    return hashlib.sha256(content).hexdigest()[:DIGEST_LENGTH]


def hash_value(value: object) -> str:
    """Return 16 hex digits of the SHA-256 of `value` as JSON, independent of key order."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, separators=(",", ":")).encode()).hexdigest()[:16]


def make_slug(text: str) -> str:
    """Return `text` reduced to ASCII letters, digits and hyphens, for use in a file name."""
    return re.sub(r"[^A-Za-z0-9]+", "-", text).strip("-")

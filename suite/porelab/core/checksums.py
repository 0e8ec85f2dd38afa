"""Checksums that detect corruption in safetensors files, zip archives and cache files."""

import io
import json
import time
import zipfile
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

from porelab.core.files import hash_content, hash_file, hash_value, write_atomically

CHECKSUM_KEY = "porelab.checksum"
PLACEHOLDER = "0" * len(hash_content(b""))
ZIP_END_SIGNATURE = b"PK\x05\x06"
ZIP_END_RECORD_BYTES = 22
TIMESTAMP_RESOLUTION_S = 2


class ChecksumError(ValueError):
    """A file's content does not match its stored checksum."""

    def __init__(self) -> None:
        super().__init__("its content does not match its checksum")


def serialize_safetensors(save: Callable[..., bytes], tensors: dict[str, Any]) -> bytes:
    """Serialize `tensors` with a checksum, using `save` of safetensors.torch or safetensors.numpy.

    The checksum is in the header's metadata. It covers the complete file, with PLACEHOLDER in its own position.
    """
    content = save(tensors, metadata={CHECKSUM_KEY: PLACEHOLDER})
    return content.replace(PLACEHOLDER.encode(), hash_content(content).encode(), 1)


def read_verified_safetensors(path: Path) -> bytes:
    """Return the bytes of the safetensors file at `path`, and raise `ValueError` if they are corrupt.

    A file without metadata has no checksum, and is accepted.
    """
    content = path.read_bytes()
    match json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")]):
        case {"__metadata__": dict(metadata)}:
            # A corrupt key must not be mistaken for a file without a checksum.
            checksum = str(metadata.get(CHECKSUM_KEY))
            if hash_content(content.replace(checksum.encode(), PLACEHOLDER.encode(), 1)) != checksum:
                raise ChecksumError
    return content


def append_zip_checksum(archive: bytes) -> bytes:
    """Return `archive` with its checksum as the zip comment.

    `archive` must have no comment, so that its last field is the comment length.
    """
    content = archive[:-2] + len(PLACEHOLDER).to_bytes(2, "little")
    return content + hash_content(content).encode()


def is_zip_intact(content: bytes) -> bool:
    """Return whether the zip archive `content` matches its checksum.

    An archive without a comment is verified by the CRC-32 of each member, which torch.load ignores.
    """
    if not content[-ZIP_END_RECORD_BYTES:].startswith(ZIP_END_SIGNATURE):
        return hash_content(content[: -len(PLACEHOLDER)]).encode() == content[-len(PLACEHOLDER) :]
    try:
        return zipfile.ZipFile(io.BytesIO(content)).testzip() is None
    except Exception:  # The type depends on which header field is corrupt.
        return False


def write_cache_json(path: Path, value: Any) -> None:
    """Write `value` to `path` as JSON with a checksum, for `read_cache_json`."""
    write_atomically(path, json.dumps({"checksum": hash_value(value), "value": value}))


def read_cache_json(path: Path) -> Any:
    """Return the value stored at `path`, or None if the file is missing or corrupt and must be rebuilt."""
    try:
        document = json.loads(path.read_bytes())
        return document["value"] if hash_value(document["value"]) == document["checksum"] else None
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
        return None


def matches_digest(path: Path, expected_digest: str) -> bool:
    """Return whether the file at `path` exists and has `expected_digest`.

    A process hashes a file once, and again only after the file has changed. The result is not stored on disk, because
    corruption by the storage device changes no timestamp.
    """
    try:
        file_stat = path.stat()
    except FileNotFoundError:
        return False
    if time.time() - file_stat.st_ctime < TIMESTAMP_RESOLUTION_S:  # A second write could get the same timestamps.
        return hash_file(path) == expected_digest
    file_version = (file_stat.st_ino, file_stat.st_size, file_stat.st_mtime_ns, file_stat.st_ctime_ns)
    return _compute_memoized_digest(path, file_version) == expected_digest


@lru_cache(maxsize=1024)
def _compute_memoized_digest(path: Path, file_version: tuple[int, ...]) -> str:
    return hash_file(path)

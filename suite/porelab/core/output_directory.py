"""An output directory, in which a command replaces its own unedited files and no others.

The manifest holds `name<TAB>digest` lines. A digest is appended and synced before its file is renamed into position,
so after a kill at any point the manifest has the digest of every file that the command wrote.
"""

import logging
import os
import threading
import time
import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path

from porelab.core.errors import InputError
from porelab.core.files import copy_atomically, hash_content, hash_file, open_atomically, write_atomically

BACKUP_DIRECTORY = ".porelab-backup"
UNVERIFIED = ""
"""The digest of a file that was listed without one. The file is backed up before it is replaced or deleted."""
MODIFIED = "modified"
"""The digest of an unverified file that is newer than its manifest. The file is never replaced or deleted."""


class OutputDirectory:
    """The files that one command writes in a directory, tracked by a manifest."""

    def __init__(
        self, directory: Path, names: Iterable[str], manifest_name: str, unverified_names: Iterable[str] = ()
    ) -> None:
        """Open `directory` with the manifest `manifest_name`. Raise `InputError` if one of `names` is not replaceable.

        `names` are validated now, before any computation, and each file again when it is written. `unverified_names`
        are the existing files that count as this command's if there is no manifest yet.
        """
        self.directory = directory
        self.written_names: set[str] = set()
        self._manifest_path = directory / manifest_name
        self._lock = threading.Lock()
        backup_name = f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:8]}"
        self._backup_directory = directory / BACKUP_DIRECTORY / backup_name
        if self._manifest_path.exists():
            self._digests = self._read_manifest()
        else:
            self._digests = {name: {UNVERIFIED} for name in unverified_names}
        for name in sorted(set(names)):
            # Such a file may prove identical to the new content, which is not known yet.
            if MODIFIED not in self._digests.get(name, ()):
                self._validate_file(name)
        self._write_manifest()

    def write_file(self, name: str, content: str | bytes) -> None:
        """Write `content` to the relative path `name`. Raise `InputError` if that file was edited."""
        self.write_files({name: content})

    def write_files(self, files: Mapping[str, str | bytes], is_merged: bool = False) -> None:
        """Write each content in `files` to its relative path. If one was edited, raise `InputError` and write none.

        With `is_merged`, the content includes the user's edits, so an edited file is backed up and replaced.
        """
        contents = {name: content.encode() if isinstance(content, str) else content for name, content in files.items()}
        digests = {name: hash_content(content) for name, content in contents.items()}
        if not is_merged:
            for name, digest in digests.items():
                self._validate_file(name, digest)
        for name, content in contents.items():
            self._replace_file(name, content, digests[name], is_merged)

    def finish_writing(self, delete_stale: bool = True) -> None:
        """Compact the manifest.

        With `delete_stale`, first delete the unedited files that were not written again, which would be mistaken for
        current results.
        """
        if delete_stale:
            for name in self._digests.keys() - self.written_names:
                self._delete_stale_file(name)
        self._digests = {name: digests for name, digests in self._digests.items() if (self.directory / name).exists()}
        self._write_manifest()

    def abort_writing(self) -> None:
        """Finish a command that could write nothing, and keep the previous files."""
        self.finish_writing(delete_stale=False)

    def _delete_stale_file(self, name: str) -> None:
        path = self.directory / name
        if path.is_file() and path.resolve().is_relative_to(self.directory.resolve()):
            if UNVERIFIED in self._digests[name]:
                self._save_backup(name)
                path.unlink()
            elif hash_file(path) in self._digests[name]:
                path.unlink()

    def _replace_file(self, name: str, content: bytes, digest: str, is_merged: bool) -> None:
        def protect_edits() -> None:
            if not self._is_replaceable(name, digest):
                if not is_merged:
                    self._validate_file(name, digest)
                self._save_backup(name)

        with self._lock, self._manifest_path.open("ab") as manifest:
            manifest.write(f"{name}\t{digest}\n".encode())
            manifest.flush()
            os.fsync(manifest.fileno())
        # The check follows the sync, which is slow, so that it also detects an edit made in that time.
        with open_atomically(self.directory / name, before_rename=protect_edits) as file:
            file.write(content)
        self._digests[name] = {digest}
        self.written_names.add(name)

    def _is_replaceable(self, name: str, new_digest: str | None) -> bool:
        """Return whether the file is absent, is as this command wrote it, or already has `new_digest`."""
        path = self.directory / name
        return not path.exists() or (path.is_file() and hash_file(path) in {new_digest, *self._digests.get(name, ())})

    def _validate_file(self, name: str, new_digest: str | None = None) -> None:
        if UNVERIFIED not in self._digests.get(name, ()) and not self._is_replaceable(name, new_digest):
            cause = "was changed after porelab wrote it" if name in self._digests else "is not this command's file"
            raise InputError(f"{self.directory / name} {cause}. Move it, or choose another --out.")

    def _save_backup(self, name: str) -> None:
        with self._lock:
            if not self._backup_directory.exists():
                logging.getLogger(__name__).warning(
                    "Files that may contain your edits, such as %s, are backed up in %s.", name, self._backup_directory
                )
            copy_atomically(self.directory / name, self._backup_directory / name)

    def _read_manifest(self) -> dict[str, set[str]]:
        digests: dict[str, set[str]] = {}
        manifest_mtime_ns = self._manifest_path.stat().st_mtime_ns
        # The text after the last newline is an incomplete append.
        for line in self._manifest_path.read_bytes().decode(errors="replace").split("\n")[:-1]:
            name, _, digest = line.rpartition("\t")
            path = self.directory / name
            if name:
                is_modified = digest == UNVERIFIED and path.exists() and path.stat().st_mtime_ns > manifest_mtime_ns
                digests.setdefault(name, set()).add(MODIFIED if is_modified else digest)
        return digests

    def _write_manifest(self) -> None:
        lines = sorted(f"{name}\t{digest}\n" for name, digests in self._digests.items() for digest in digests)
        write_atomically(self._manifest_path, "".join(lines))


def replace_outputs(directory: Path, files: Mapping[str, str | bytes], manifest_name: str) -> list[Path]:
    """Write `files` to `directory`, delete the stale files in its manifest `manifest_name`, and return the paths.

    Raise `InputError` if one of `files` was edited.
    """
    output_directory = OutputDirectory(directory, (), manifest_name)
    output_directory.write_files(files)
    output_directory.finish_writing()
    return [directory / name for name in files]


def write_output_file(path: Path, content: str | bytes) -> None:
    """Write a command's only output, `content`, to `path`. Raise `InputError` if that file was edited.

    The file has its own manifest. An existing file without one is backed up.
    """
    unverified_names = [path.name] if path.is_file() else []
    output_directory = OutputDirectory(path.parent, (), f".{path.name}-written", unverified_names)
    output_directory.write_file(path.name, content)
    output_directory.finish_writing()

"""An edited output file survives every interruption, and an unedited one never blocks a command."""

import os
import shutil

import pytest

from porelab import InputError
from porelab.core.output_directory import BACKUP_DIRECTORY, OutputDirectory, replace_outputs, write_output_file

MANIFEST_NAME = ".written"
FIRST_FILES = {"a.csv": "a1", "figures/b.png": "b1", "stale.csv": "s1"}
SECOND_FILES = {"a.csv": "a2", "figures/b.png": "b2", "new.csv": "n2"}
THIRD_FILES = {"a.csv": "a3", "figures/b.png": "b3"}


def write_incrementally(directory, files, manifest_name):
    output_directory = OutputDirectory(directory, files, manifest_name)
    for name, content in files.items():
        output_directory.write_file(name, content)
    output_directory.finish_writing()


def read_files(directory):
    return {path.relative_to(directory).as_posix(): path.read_text() for path in directory.glob("**/[a-z]*.*")}


def read_backups(directory):
    return {path.read_text() for path in (directory / BACKUP_DIRECTORY).rglob("*") if path.is_file()}


def write_without_digests(directory, files):
    """Write `files` with a manifest that has no digests, as porelab 0.2 wrote a report."""
    for name, content in files.items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_text(content)
    (directory / MANIFEST_NAME).write_text("".join(f"{name}\t\n" for name in files))


@pytest.fixture(params=[write_incrementally, replace_outputs])
def write_outputs(request):
    return lambda directory, files: request.param(directory, files, MANIFEST_NAME)


@pytest.fixture
def snapshots(tmp_path, monkeypatch, write_outputs):
    """Every state in which SIGKILL can leave the directory during a second command."""
    directory, snapshots = tmp_path / "out", []
    write_outputs(directory, FIRST_FILES)

    def add_snapshot(function):
        def call_after_snapshot(*arguments):
            snapshots.append(shutil.copytree(directory, tmp_path / f"snapshot-{len(snapshots)}"))
            return function(*arguments)

        return call_after_snapshot

    with monkeypatch.context() as patch:
        for name in ("fsync", "replace", "unlink"):
            patch.setattr(os, name, add_snapshot(getattr(os, name)))
        write_outputs(directory, SECOND_FILES)
    assert len(snapshots) > 3 * len(SECOND_FILES)
    return snapshots


def test_interrupted_command_can_run_again(snapshots, write_outputs):
    for directory in snapshots:
        write_outputs(directory, THIRD_FILES)
        assert read_files(directory) == THIRD_FILES


def test_edit_after_an_interruption_is_not_replaced(snapshots, write_outputs):
    for directory in snapshots:
        (directory / "a.csv").write_text("edited")
        with pytest.raises(InputError, match="a.csv was changed"):
            write_outputs(directory, THIRD_FILES)
        assert (directory / "a.csv").read_text() == "edited"


def test_edit_after_an_interruption_is_not_deleted(snapshots, write_outputs):
    edited_files = {"stale.csv": "edited", "new.csv": "edited"}
    for directory in snapshots:
        for name, content in edited_files.items():
            (directory / name).write_text(content)
        write_outputs(directory, THIRD_FILES)
        assert read_files(directory) == THIRD_FILES | edited_files


@pytest.mark.parametrize("name", ["a.csv", "new.csv"])
def test_edit_while_the_replacement_is_synced_is_not_replaced(tmp_path, monkeypatch, name):
    replace_outputs(tmp_path, FIRST_FILES, MANIFEST_NAME)
    output_directory = OutputDirectory(tmp_path, SECOND_FILES, MANIFEST_NAME)
    monkeypatch.setattr(os, "fsync", lambda _: any(tmp_path.glob(".*.tmp")) and (tmp_path / name).write_text("edited"))
    with pytest.raises(InputError, match=name):
        output_directory.write_file(name, SECOND_FILES[name])
    assert (tmp_path / name).read_text() == "edited"


def test_incomplete_manifest_line_does_not_disable_the_check(tmp_path, write_outputs):
    write_outputs(tmp_path, FIRST_FILES)
    (tmp_path / "a.csv").write_text("edited")
    with (tmp_path / MANIFEST_NAME).open("a") as manifest:
        manifest.write("a.csv\t")
    with pytest.raises(InputError, match="a.csv was changed"):
        write_outputs(tmp_path, SECOND_FILES)


def test_files_without_digests_are_backed_up_if_they_differ(tmp_path, write_outputs, caplog):
    write_without_digests(tmp_path, FIRST_FILES)
    write_outputs(tmp_path, expected_files := {"a.csv": "a2", "figures/b.png": "b1"})
    assert read_backups(tmp_path) == {"a1", "s1"} and BACKUP_DIRECTORY in caplog.text
    assert {name: text for name, text in read_files(tmp_path).items() if name[0] != "."} == expected_files


def test_file_without_a_digest_that_is_newer_than_its_manifest_is_not_replaced(tmp_path, write_outputs):
    write_without_digests(tmp_path, FIRST_FILES)
    os.utime(tmp_path / MANIFEST_NAME, (0, 0))
    for _ in range(2):
        with pytest.raises(InputError, match="a.csv was changed"):
            write_outputs(tmp_path, SECOND_FILES)
    write_outputs(tmp_path, {"a.csv": "a1"})
    assert read_files(tmp_path) == FIRST_FILES


def test_single_output_file_is_backed_up_if_unlisted_and_kept_if_edited(tmp_path):
    (path := tmp_path / "network.onnx").write_text("unlisted")
    for content in ("first", "second"):
        write_output_file(path, content)
    assert path.read_text() == "second" and read_backups(tmp_path) == {"unlisted"}
    path.write_text("edited")
    with pytest.raises(InputError, match="network.onnx was changed"):
        write_output_file(path, "third")
    assert path.read_text() == "edited"

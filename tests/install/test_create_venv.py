"""`scripts/create-venv.sh`, on a PATH that holds only the interpreters that each test provides."""

import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[2]
REQUIRED_VERSION = (REPOSITORY / ".python-version").read_text().strip()
BASE_PYTHON = Path(sys.executable).resolve()


@pytest.fixture
def bin_directory(tmp_path):
    directory = tmp_path / "bin"
    directory.mkdir()
    for program in ("cat", "dirname", "ls", "mktemp", "readlink", "rm", "tail"):
        (directory / program).symlink_to(shutil.which(program))
    return directory


def write_script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def write_outdated_venv(directory):
    write_script(directory / "bin" / "python", "exit 1")
    (directory / "pyvenv.cfg").write_text("version = 3.13.0\n")
    (directory / "installed").touch()
    return directory


def create_venv(directory, bin_directory):
    command = [REPOSITORY / "scripts" / "create-venv.sh", directory]
    return subprocess.run(command, env={"PATH": str(bin_directory)}, capture_output=True, text=True)


def get_python_version(venv_directory):
    script = "import sys; print('%d.%d' % sys.version_info[:2])"
    return subprocess.check_output([venv_directory / "bin" / "python", "-c", script], text=True).strip()


def test_outdated_venv_is_rebuilt_once_with_the_interpreter_on_path(tmp_path, bin_directory):
    write_script(bin_directory / "python3", "exit 1")
    (bin_directory / f"python{REQUIRED_VERSION}").symlink_to(BASE_PYTHON)
    venv_directory = write_outdated_venv(tmp_path / "my venv")
    assert "Rebuilding" in create_venv(venv_directory, bin_directory).stdout
    assert get_python_version(venv_directory) == REQUIRED_VERSION
    assert not (venv_directory / "installed").exists()

    (venv_directory / "installed").touch()
    result = create_venv(venv_directory, bin_directory)
    assert (result.returncode, result.stdout) == (0, "")
    assert (venv_directory / "installed").exists()


def test_uv_installs_the_interpreter_when_path_has_only_an_inactive_shim(tmp_path, bin_directory):
    write_script(bin_directory / f"python{REQUIRED_VERSION}", "exit 127")
    write_script(bin_directory / "uv", f'echo "$@" >> {tmp_path}/uv.log; [ "$2" = install ] || echo {BASE_PYTHON}')
    assert create_venv(tmp_path / "venv", bin_directory).returncode == 0
    assert get_python_version(tmp_path / "venv") == REQUIRED_VERSION
    assert (tmp_path / "uv.log").read_text().startswith(f"python install --no-bin {REQUIRED_VERSION}\n")


@pytest.mark.parametrize("failing_program", ["uv", "python3"])
def test_missing_interpreter_gives_one_message_and_keeps_the_existing_venv(tmp_path, bin_directory, failing_program):
    write_script(bin_directory / failing_program, "echo retrying >&2; echo no network >&2; exit 1")
    venv_directory = write_outdated_venv(tmp_path / "venv")
    result = create_venv(venv_directory, bin_directory)
    (message,) = result.stderr.splitlines()
    assert result.returncode == 1 and f"Install Python {REQUIRED_VERSION}" in message and "no network" in message
    assert (venv_directory / "installed").exists()


def test_directory_that_is_not_a_venv_is_not_cleared(tmp_path, bin_directory):
    (bin_directory / "python3").symlink_to(BASE_PYTHON)
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "notes.txt").touch()
    assert "not a virtual environment" in create_venv(tmp_path / "data", bin_directory).stderr
    assert (tmp_path / "data" / "notes.txt").exists()


def test_package_requires_the_pinned_python_version():
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    assert project["requires-python"].startswith(f">={REQUIRED_VERSION},")


def test_constraints_hold_only_pinned_versions():
    lines = (REPOSITORY / ".ci" / "constraints.txt").read_text().splitlines()[1:]
    assert lines and all(line.count("==") == 1 and "/" not in line for line in lines)

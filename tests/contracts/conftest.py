import os
import shutil

import pytest

from tests.contracts.stores import FIXTURE_DIRECTORY

MOCK_EXIT_CODES = {"squeue": 0, "sacct": 0, "sinfo": 0, "scancel": 0, "sbatch": 1, "scontrol": 1}


@pytest.fixture
def mock_slurm(tmp_path, monkeypatch):
    """Put SLURM commands on PATH that report an empty queue and reject submissions."""
    command_directory = tmp_path / "bin"
    command_directory.mkdir()
    for command, exit_code in MOCK_EXIT_CODES.items():
        (command_directory / command).write_text(f"#!/bin/sh\nexit {exit_code}\n")
        (command_directory / command).chmod(0o755)
    monkeypatch.setenv("PATH", str(command_directory), prepend=os.pathsep)


@pytest.fixture
def released_project(tmp_path, monkeypatch, mock_slurm):
    """Copy the released store with its job files and data into `tmp_path`, and make that the working directory."""
    shutil.copytree(FIXTURE_DIRECTORY, tmp_path, dirs_exist_ok=True)
    # A claim expires by its modification time, which git does not preserve.
    for claim_path in tmp_path.rglob("claim-*"):
        os.utime(claim_path, (0, 0))
    monkeypatch.chdir(tmp_path)
    return tmp_path

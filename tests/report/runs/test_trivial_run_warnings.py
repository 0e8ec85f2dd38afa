"""A run that is no better than a trivial predictor produces a warning when it finishes."""

import subprocess
import sys

import pytest

from tests.helpers import TINY_SEGMENT_BLOCK, run_porelab, write_job

WARNING = "warning: no better than a trivial predictor: validation F1"


@pytest.fixture(scope="module")
def finished_job(tmp_path_factory):
    directory = tmp_path_factory.mktemp("warnings")
    blocks = [
        TINY_SEGMENT_BLOCK | {"model": "unet", "epochs": 1, "learning_rate": 1e-9},
        TINY_SEGMENT_BLOCK | {"model": "se-unet", "epochs": 8, "learning_rate": 0.03},
    ]
    write_job(directory, *blocks, resources={"max_parallel": 1})
    process = run_porelab("run", "job.toml", cwd=directory)
    assert process.returncode == 0, process.stderr
    return directory, process


def test_run_warns_of_the_trivial_run_only(finished_job):
    _, process = finished_job
    (line,) = (line for line in process.stderr.splitlines() if WARNING in line)
    assert " unet on spots" in line and process.stdout.count("1, 1 trivial") == 1


def test_status_and_log_show_the_warning(finished_job):
    directory, _ = finished_job
    output = run_porelab("status", cwd=directory).stdout
    (line,) = (line for line in output.splitlines() if WARNING in line)
    assert " unet on spots" in line and "2 done; 1 done with a warning." in output
    assert WARNING in run_porelab("logs", line.split()[0], cwd=directory).stdout


def test_status_reads_the_warning_without_heavy_imports(finished_job):
    directory, _ = finished_job
    script = (
        "import sys, porelab; print([run.detail for run in porelab.status().runs]);"
        "assert not {'pandas', 'pyarrow', 'torch'} & sys.modules.keys()"
    )
    assert WARNING in subprocess.check_output([sys.executable, "-c", script], cwd=directory, text=True)

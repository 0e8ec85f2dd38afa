"""Commands show the results of the data and settings that were requested."""

import json
import math
import shutil

import pytest

from porelab import InputError, expand_job, load, status
from porelab.core.storage.store import RunDirectory
from tests.helpers import run_job_in_process, write_job, write_spots_dataset

ANNOTATE_BLOCK = {"kind": "annotate", "data": "spots"}


def get_state_counts(cli, *arguments):
    return json.loads(cli("status", "--json", *arguments).out)["counts"]


def test_other_data_or_settings_never_show_previous_results(cli, tmp_path, store):
    job = run_job_in_process(write_job(tmp_path, ANNOTATE_BLOCK, {"kind": "optimum"}), store)
    write_spots_dataset(tmp_path / "other", first_seed=100)
    assert get_state_counts(cli, "job.toml") == {"done": 2}
    assert get_state_counts(cli, "job.toml", "--data=spots=other") == {"done": 1, "missing": 1}
    assert cli("report", "job.toml", "--data=spots=other", "--out=out").code == 0
    assert "0 of 1" in (tmp_path / "out" / "scores.md").read_text()
    for command in ("status", "report"):
        for option in ("--data=spots=other", "--set=seeds=[1]"):
            result = cli(command, option)
            assert result.code == 2 and "Name the job" in result.err
    with pytest.raises(InputError, match="already expanded"):
        status(job, store, data={"spots": tmp_path / "other"})


def test_identical_job_files_in_two_directories_are_distinguished(cli, tmp_path, store):
    for index, name in enumerate(["first", "second"]):
        write_spots_dataset(tmp_path / name / "spots", first_seed=100 * index)
        write_job(tmp_path / name, ANNOTATE_BLOCK)
    run_job_in_process(tmp_path / "first" / "job.toml", store)
    assert get_state_counts(cli, "first/job.toml") == {"done": 1}
    assert get_state_counts(cli, "second/job.toml") == {"missing": 1}
    assert "no completed run of this job" in cli("report", "second/job.toml").err

    (tmp_path / "first").rename(tmp_path / "moved")
    shutil.rmtree(tmp_path / "moved" / "spots")
    assert get_state_counts(cli, "moved/job.toml") == {"done": 1}


def test_collect_names_each_conflicting_run_and_the_copy_used(cli, tmp_path, store):
    (tmp_path / "main.py").write_text("def compute(seed): return {'value': seed, 'undefined': float('nan')}")
    job_file = write_job(tmp_path, {"kind": "custom", "function": "main.py:compute"}, seeds=[1, 2])
    for directory in (store, tmp_path / "other"):
        run_job_in_process(job_file, directory)
    assert cli("collect", "other").err == ""

    conflicting_id = expand_job(job_file, store).runs[0].id
    scalars = [("value", 7, None), ("undefined", math.nan, None)]
    RunDirectory(tmp_path / "other" / "runs" / conflicting_id).write_scalars(scalars)
    result = cli("collect", "other")
    (line,) = result.err.splitlines()
    assert result.code == 0 and f"Run {conflicting_id} has different results (scalars)" in line
    assert line.endswith(f"The copy in {store} is collected.")
    assert sorted(load(store, "scalars")["value"].dropna()) == [1, 2]

"""Corrupt state files neither raise an exception nor block a job."""

import os

import pytest

from porelab import collect, expand_job, logs, status
from porelab.core.files import write_atomically
from porelab.core.jobs import save_job
from porelab.core.storage.store import Store
from porelab.launch.claims import ClaimOwner, acquire_claim, find_live_owner
from porelab.launch.cluster.submissions import (
    SUBMISSION_FILE_NAME,
    JobArray,
    Submission,
    get_shard_path,
    get_submission_directory,
    iterate_shard_tasks,
)
from porelab.launch.cluster.worker import run_shard
from tests.helpers import run_job_in_process, write_job

CORRUPT_CONTENTS = [b"", b"\xff\xfe\x00", b'{"token": ', b"[]"]


@pytest.fixture
def job(tmp_path, store, monkeypatch):
    (tmp_path / "main.py").write_text("def compute(): return {'value': 1}")
    job = expand_job(write_job(tmp_path, {"kind": "custom", "function": "main.py:compute"}), store)
    save_job(Store.from_path(store), job)
    (tmp_path / "squeue").write_text("#!/bin/sh\n")
    (tmp_path / "squeue").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    return job


@pytest.mark.parametrize("content", CORRUPT_CONTENTS)
def test_corrupt_claim_is_taken_over_and_fenced(tmp_path, content):
    (tmp_path / "claim-3").write_bytes(content)
    assert find_live_owner(tmp_path) is None
    assert acquire_claim(tmp_path, ClaimOwner.from_current_process()).number == 4


@pytest.mark.parametrize("name", ["claim-notes", "claim-", "claim-1.bak", "claim-007", "claim--2", "claim-²"])
def test_stray_claim_file_is_ignored(tmp_path, name):
    owner = ClaimOwner.from_current_process()
    acquire_claim(tmp_path, owner)
    (tmp_path / name).write_text("text")
    assert find_live_owner(tmp_path) == owner


@pytest.mark.parametrize("content", CORRUPT_CONTENTS)
@pytest.mark.parametrize(("name", "expected_state"), [("progress.json", "missing"), ("failure.json", "failed")])
def test_run_with_a_corrupt_state_file_is_listed_and_finishes(job, store, name, expected_state, content):
    write_atomically(store / "runs" / job.runs[0].id / name, content)
    assert status(store=store).state_counts == {expected_state: 1}
    assert collect(store=store)["runs"] == 0
    run_job_in_process(job, store)
    assert status(store=store).state_counts == {"done": 1}


@pytest.mark.parametrize("content", CORRUPT_CONTENTS)
def test_corrupt_submission_is_named_and_skipped(job, store, caplog, content):
    write_atomically(get_submission_directory(Store.from_path(store), "s") / SUBMISSION_FILE_NAME, content)
    assert status(store=store).state_counts == {"missing": 1}
    assert logs(job.runs[0].id, store) == "It has not started.\n"
    assert "submission.json is corrupt" in caplog.text


def test_corrupt_exit_reason_and_shard_files_are_reported(job, store):
    directory = get_submission_directory(Store.from_path(store), "s")
    array = JobArray(name="job.abc", shards=((job.runs[0].id,),), job_ids=("17",))
    submission = Submission(id="s", job="job", uid=os.getuid(), arrays=(array,))
    write_atomically(directory / SUBMISSION_FILE_NAME, submission.model_dump_json())
    path = get_shard_path(directory, array.name, 0)
    write_atomically(path.with_suffix(".verdict"), b"\xff\xfe")
    assert status(store=store).state_counts == {"interrupted": 1}
    path.write_bytes(b"\xff\xfe")
    with pytest.raises(SystemExit):
        run_shard(str(path))
    assert "is corrupt. Submit the job again" in next(iterate_shard_tasks(Store.from_path(store))).read_exit_reason()

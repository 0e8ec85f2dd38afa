"""Status with mock squeue and sacct scripts. tests/cluster uses the real squeue, but has no sacct."""

import os

import pytest

from porelab import expand_job, status
from porelab.core.files import write_atomically
from porelab.core.jobs import save_job
from porelab.core.storage.store import Store
from porelab.launch import scheduler
from porelab.launch.cluster.submissions import SUBMISSION_FILE_NAME, JobArray, Submission, get_submission_directory
from tests.helpers import write_job


@pytest.fixture
def get_mocked_status(tmp_path, store, monkeypatch):
    """Record a submitted job, and return a function that gets its status with the given mock SLURM commands."""
    job = expand_job(write_job(tmp_path, {"kind": "segment"}), store)
    save_job(Store.from_path(store), job)
    array = JobArray(name="job.abc", shards=((job.runs[0].id,),), job_ids=("17",))
    submission = Submission(id="s", job="job", uid=os.getuid(), arrays=(array,))
    write_atomically(
        get_submission_directory(Store.from_path(store), "s") / SUBMISSION_FILE_NAME, submission.model_dump_json()
    )
    monkeypatch.setenv("PATH", str(tmp_path))

    def get_status_with_scripts(**scripts):
        for name, script in scripts.items():
            (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
            (tmp_path / name).chmod(0o755)
        return status(store=store)

    return get_status_with_scripts


def test_status_uses_sacct_for_a_job_that_squeue_no_longer_lists(get_mocked_status):
    (run,) = get_mocked_status(squeue="", sacct="echo '17|OUT_OF_MEMORY'").runs
    assert (run.state, run.detail) == ("interrupted", "SLURM job 17 is OUT_OF_MEMORY.")


def test_status_without_sacct_reports_an_unlisted_job_as_ended(get_mocked_status):
    actual = get_mocked_status(squeue="")
    assert (actual.runs[0].detail, actual.is_active, actual.warning) == ("SLURM job 17 is gone.", False, None)


def test_status_is_unknown_if_squeue_fails(get_mocked_status):
    actual = get_mocked_status(squeue="echo 'Unable to contact slurm controller' >&2; exit 1")
    assert "Unable to contact" in actual.warning
    assert actual.runs[0].state == "unknown"


def test_status_is_active_while_a_job_is_requeued(get_mocked_status):
    assert get_mocked_status(squeue="echo 'job.abc|0|17|COMPLETING|None'").is_active


@pytest.mark.parametrize(
    ("private_data", "uid_offset", "expected_ended"), [("jobs,usage", 1, False), ("jobs", 0, True), ("none", 1, True)]
)
def test_has_attempt_ended_is_false_for_another_users_hidden_job(
    get_mocked_status, private_data, uid_offset, expected_ended
):
    get_mocked_status(
        squeue="echo 'Invalid job id specified' >&2; exit 1", scontrol=f"echo 'PrivateData = {private_data}'"
    )
    attempt = scheduler.JobAttempt(cluster="", job_id="17", restarts=0, uid=os.getuid() + uid_offset)
    try:
        assert scheduler.has_attempt_ended(attempt) == expected_ended
    finally:
        scheduler._query_configuration.cache_clear()
        scheduler._query_attempt_ended.cache_clear()

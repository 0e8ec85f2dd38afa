"""`fixtures/store-1-all-kinds` was written by porelab 0.2.0, in format 1. Never edit or regenerate it.

Its manifest.json holds the values that the same release read from it. The SLURM commands were mocks, host names and
paths are placeholders, and the submission's code copy, script and pickles are omitted.
"""

import json
from pathlib import Path

import pytest

from porelab import collect, expand_job, load, logs, pores, predict, recommend, status
from porelab.core.jobs import Job, Trial
from porelab.core.runs import Run
from porelab.core.storage.store import Failure, Progress
from porelab.launch.claims import ClaimOwner
from porelab.launch.cluster.submissions import Shard, Submission
from porelab.report import run_scores, tables
from tests.contracts.snapshots import assert_matches_snapshot
from tests.contracts.stores import MANIFEST, assert_run_resumes, get_finished_run_id

pytestmark = pytest.mark.usefixtures("released_project")

RECORD_CLASSES = {
    "jobs/*.json": Job,
    "runs/*/spec.json": Run,
    "runs/*/progress.json": Progress,
    "runs/*/failure.json": Failure,
    "runs/*/claim-*": ClaimOwner,
    "searches/*/trial-*.json": Trial,
    "submissions/*/submission.json": Submission,
    "submissions/*/shards/*.json": Shard,
}


def select_expected_keys(actual, expected):
    """Drop from `actual` the keys that were added after the release."""
    if isinstance(expected, dict):
        return {key: select_expected_keys(actual[key], value) for key, value in expected.items()}
    if isinstance(expected, list):
        return [select_expected_keys(*pair) for pair in zip(actual, expected, strict=True)]
    return actual


@pytest.mark.parametrize("job_name", ["finished", "interrupted", "submitted"])
def test_job_expands_to_the_stored_run_ids(job_name):
    run_ids = {}
    for run in expand_job(f"{job_name}.toml").runs:
        run_ids.setdefault(f"{run.spec.kind} {run.method}", []).append(run.id)
    assert run_ids == MANIFEST["run_ids"][job_name]


def test_search_keeps_its_id_and_its_stopped_trials():
    assert expand_job("search.toml").search.id == MANIFEST["search_id"]
    assert {run.run_id: run.state for run in status("search.toml").runs} == MANIFEST["trial_states"]
    assert {"done", "stopped"} == set(MANIFEST["trial_states"].values())


@pytest.mark.parametrize("pattern", RECORD_CLASSES)
def test_stored_json_round_trips_with_the_same_keys_and_values(pattern):
    # A released claim is an empty file.
    contents = [content for path in Path("results").glob(pattern) if (content := path.read_bytes())]
    assert contents
    for content in contents:
        expected = json.loads(content)
        actual = json.loads(RECORD_CLASSES[pattern].model_validate_json(content).model_dump_json())
        assert select_expected_keys(actual, expected) == expected


def test_every_row_loads_from_run_directories_and_from_collected_tables():
    collect(["results"], "merged")
    for store in ("results", "merged"):
        row_counts = {table: len(load(store, table, stopped=True)) for table in MANIFEST["row_counts"]}
        assert row_counts == MANIFEST["row_counts"]
    assert run_scores("results").set_index("run_id")["f1"].dropna().to_dict() == pytest.approx(MANIFEST["f1"])


@pytest.mark.parametrize("method", ["pix2pix", "usamnet", "window-cnn", "fusion", "random-search"])
def test_interrupted_run_resumes_from_its_checkpoint(released_project, method):
    assert_run_resumes(released_project, method)


def test_status_and_logs_show_the_failure_and_the_submission():
    assert status().state_counts == MANIFEST["state_counts"]
    (failed_run,) = status("submitted.toml").runs
    assert (failed_run.state, failed_run.detail) == ("failed", "ValueError: injected failure")
    assert "4101_0_log.out" in logs(failed_run.run_id)
    Path("results", "runs", failed_run.run_id, "failure.json").unlink()
    assert "1 of this job's runs failed" in status("submitted.toml").runs[0].detail


@pytest.mark.parametrize("run_key", MANIFEST["predicted_porosity_percent"])
def test_predict_reproduces_the_released_porosity(run_key):
    code = "architecture.py" if "TinyNet" in run_key else None
    result = predict(get_finished_run_id(*run_key.split()), "spots/images", "predicted", code=code)
    porosity = result.images.set_index("image")["porosity_percent"].to_dict()
    assert porosity == pytest.approx(MANIFEST["predicted_porosity_percent"][run_key], abs=0.2)


def test_predict_reproduces_the_released_ensemble_uncertainty():
    run_id = get_finished_run_id("ensemble", "TinyNet-ensemble")
    images = predict(run_id, "spots/images", "predicted", code="architecture.py").images
    uncertainty = images.set_index("image")["uncertainty"].to_dict()
    assert uncertainty == pytest.approx(MANIFEST["ensemble_uncertainty"], rel=0.05)


@pytest.mark.parametrize("method", ["window-cnn", "fusion"])
def test_pores_reproduces_the_released_pore_types(method):
    result = pores("spots/images", "measured", 10, model=get_finished_run_id("poretype", method))
    assert result.pores["pore_type"].tolist() == MANIFEST["pore_types"][method]


@pytest.mark.parametrize("method", ["dqn", "random-search"])
def test_recommend_reproduces_the_released_parameters(method):
    result = recommend(run=get_finished_run_id("agent", method))
    assert result.best_point == pytest.approx(MANIFEST["recommended_parameters"][method], rel=1e-3)


def test_report_tables_keep_their_names():
    assert_matches_snapshot("report/released_store_tables", sorted(tables("results")))


@pytest.mark.slow
def test_report_command_writes_every_table_and_figure(cli):
    result = cli("report", "--json")
    assert result.code == 0, result.err
    paths = json.loads(result.out)
    assert all(Path(path).stat().st_size for path in paths)
    assert_matches_snapshot("report/released_store_files", sorted(paths))

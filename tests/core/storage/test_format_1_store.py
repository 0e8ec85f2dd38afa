"""`fixtures/store-1` was written by porelab 0.2.0, in format 1. Every later version must open it unchanged."""

import json
import shutil

import pytest

from porelab import collect, expand_job, load, pores, predict, status
from porelab.core.storage.schemas import SCHEMAS
from porelab.report import run_scores, write_report
from tests.helpers import REPOSITORY, run_job_in_process

FIXTURE_DIRECTORY = REPOSITORY / "tests" / "fixtures" / "store-1"
EXPECTED = json.loads((FIXTURE_DIRECTORY / "written.json").read_text())


@pytest.fixture
def project_directory(tmp_path):
    return shutil.copytree(FIXTURE_DIRECTORY, tmp_path / "old")


def test_job_keeps_its_run_ids_and_the_unfinished_run_resumes(project_directory):
    assert [
        run.id for run in expand_job(project_directory / "job.toml", project_directory / "results").runs
    ] == EXPECTED["run_ids"]
    assert status(store=project_directory / "results").state_counts == {
        "done": len(EXPECTED["run_ids"]) - 1,
        "interrupted": 1,
    }
    run_job_in_process(project_directory / "job.toml", project_directory / "results")
    assert sorted(load(project_directory / "results")["resumed_from"])[-2:] == [0, 1]


def test_every_row_loads_from_run_directories_and_from_collected_tables(project_directory, tmp_path):
    assert {table: len(load(project_directory / "results", table)) for table in EXPECTED["rows"]} == EXPECTED["rows"]
    shutil.rmtree(project_directory / "results" / "tables")
    assert collect([project_directory / "results"], tmp_path / "merged") == dict.fromkeys(SCHEMAS, 0) | EXPECTED["rows"]
    assert run_scores(project_directory / "results").set_index("run_id")["f1"].dropna().to_dict() == pytest.approx(
        EXPECTED["f1"]
    )
    assert {"scores", "pore-types", "agents", "failures"} <= {
        path.stem for path in write_report(tmp_path / "report", project_directory / "results")
    }


def test_stored_weights_and_forest_can_predict(project_directory, tmp_path):
    run_ids = load(project_directory / "results").set_index("kind")["run_id"]
    images = project_directory / "spots" / "images"
    assert (
        len(predict(run_ids["segment"], images, tmp_path / "predicted", store=project_directory / "results").images)
        == 5
    )
    assert (
        len(
            pores(
                images, tmp_path / "measured", 10, model=run_ids["poretype"], store=project_directory / "results"
            ).pores
        )
        > 0
    )

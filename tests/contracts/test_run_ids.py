"""A changed id makes existing stores train their runs again."""

import pytest

from porelab import expand_job
from porelab.core.model_registry import MODELS
from porelab.core.specs.poretypes import CLASSIFIERS
from porelab.core.specs.process import AGENTS, ALLOYS
from porelab.imaging.datasets.loading import open_dataset
from tests.contracts.snapshots import assert_matches_snapshot
from tests.helpers import REPOSITORY, write_job

# Committed files: the digest covers their bytes, which another version of the PNG encoder may change.
DATA_DIRECTORY = REPOSITORY / "tests" / "fixtures" / "contracts" / "spots"
SEARCH_SETTINGS = {
    "trials": 4,
    "space": {"learning_rate": {"low": 1e-4, "high": 1e-2, "log": True}, "dropout": [0.25, 0.5]},
}


def list_run_ids(runs):
    return [f"{run.id} {run.config_id} {run.spec.kind} {run.method} seed={run.spec.seed}" for run in runs]


@pytest.mark.parametrize("job_name", sorted(path.stem for path in (REPOSITORY / "jobs").glob("*.toml")))
def test_shipped_job_keeps_its_run_ids(store, job_name):
    assert_matches_snapshot(f"run_ids/jobs/{job_name}", list_run_ids(expand_job(job_name, store).runs))


@pytest.mark.parametrize("recipe", ["paper", "tuned"])
def test_every_model_keeps_its_run_id(tmp_path, store, recipe):
    models = [*MODELS, "smp:fpn/resnet18.a1_in1k"]
    # A weight other than the default enters the id only for models with a classification head.
    block = {"kind": "segment", "recipe": recipe, "grid.model": models}
    job_path = write_job(tmp_path, block, block | {"classification_weight": 0.5, "gate": "sigmoid"})
    assert_matches_snapshot(f"run_ids/models_{recipe}", list_run_ids(expand_job(job_path, store).runs))


def test_every_classifier_agent_and_alloy_keeps_its_run_id(tmp_path, store):
    job_path = write_job(
        tmp_path,
        {"kind": "poretype", "grid.model": list(CLASSIFIERS)},
        {"kind": "agent", "grid.agent": list(AGENTS)},
        {"kind": "optimum", "grid.material": list(ALLOYS)},
    )
    assert_matches_snapshot("run_ids/classifiers_agents_alloys", list_run_ids(expand_job(job_path, store).runs))


def test_search_keeps_its_id(tmp_path, store):
    job_path = write_job(tmp_path, {"kind": "segment", "recipe": "paper", "epochs": 9}, search=SEARCH_SETTINGS)
    assert_matches_snapshot("run_ids/search", expand_job(job_path, store).search.id)


def test_data_directory_keeps_its_digest_and_splits():
    dataset = open_dataset(str(DATA_DIRECTORY), None)
    splits = {sample.name: f"{sample.split} group={sample.group}" for sample in dataset.samples}
    assert_matches_snapshot("run_ids/data_directory", {"digest": dataset.digest, "splits": splits})

"""The released store fixture, and descriptions of the files that runs write."""

import json

import safetensors.numpy
import torch

from porelab import expand_job, load
from tests.helpers import REPOSITORY, iterate_run_steps

FIXTURE_DIRECTORY = REPOSITORY / "tests" / "fixtures" / "store-1-all-kinds"
MANIFEST = json.loads((FIXTURE_DIRECTORY / "manifest.json").read_text())
NEURAL_AGENTS = ("dqn", "ppo")
# Their contents belong to torch, and vary with its version.
OPAQUE_CHECKPOINT_KEYS = ("schedule", "scaler")
SCORE_DEPENDENT_FILES = {"warning.txt"}
CATEGORICAL_COLUMNS = {
    "runs": ["kind", "method"],
    "history": ["split", "metric"],
    "images": ["split", "region"],
    "calibration": ["split", "quantity", "region"],
    "confusion": ["split", "reference"],
    "pores": ["split", "pore_type"],
    "previews": ["view", "role"],
    "episodes": ["phase"],
    "scalars": ["name", "unit"],
}


def get_finished_run_id(kind, method):
    return MANIFEST["run_ids"]["finished"][f"{kind} {method}"][-1]


def assert_run_resumes(project_directory, method):
    """Finish the interrupted run of `method`, and check that it continues from its checkpoint."""
    store = project_directory / "results"
    (run,) = (run for run in expand_job(project_directory / "interrupted.toml", store).runs if run.method == method)
    expected = MANIFEST["checkpoints"][run.id]
    list(iterate_run_steps(run, store))
    assert load(store, run_ids=[run.id])["resumed_from"].tolist() == [expected["step"]]
    history = load(store, "history", run_ids=[run.id])
    assert history[history["step"] <= expected["step"]]["value"].tolist() == expected["history"]
    assert history["step"].max() == expected["steps"] > expected["step"]


def list_checkpoint_entries(value, path=""):
    """List the key paths of a checkpoint in stored order, with the shape of each tensor."""
    key = path.rpartition("/")[2]
    if isinstance(value, torch.Tensor):
        return [f"{path} {list(value.shape)}"]
    if not isinstance(value, dict) or not value or key in OPAQUE_CHECKPOINT_KEYS:
        return [path]
    if "exp_avg" in value:
        return list_checkpoint_entries(value["exp_avg"], f"{path}/exp_avg")
    return [entry for name, child in value.items() for entry in list_checkpoint_entries(child, f"{path}/{name}")]


def execute_and_describe_run(run, store):
    """Execute `run`, and return its checkpoint entries, file names, weight keys and categorical column values."""
    run_directory = store / "runs" / run.id
    checkpoint_path, checkpoint_entries = run_directory / "checkpoint.pt", []
    for _ in iterate_run_steps(run, store):
        if checkpoint_path.exists():
            checkpoint_entries = list_checkpoint_entries(torch.load(checkpoint_path, weights_only=True))
    tables = {table: load(store, table, run_ids=[run.id]) for table in CATEGORICAL_COLUMNS}
    return {
        "checkpoint": checkpoint_entries,
        "files": sorted({path.name for path in run_directory.iterdir()} - SCORE_DEPENDENT_FILES),
        "weights": {
            path.name: sorted(safetensors.numpy.load_file(path)) for path in run_directory.glob("*.safetensors")
        },
        "values": {
            f"{table}.{column}": sorted(set(rows[column].dropna()))
            for table, rows in tables.items()
            for column in CATEGORICAL_COLUMNS[table]
            if len(rows)
        },
    }

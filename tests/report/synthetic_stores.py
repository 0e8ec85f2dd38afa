"""Stores whose tables are written directly, with chosen scores and without training."""

import numpy as np

from porelab import expand_job
from porelab.core.jobs import save_job
from porelab.core.storage.store import Progress, Store
from porelab.launch.execute import mark_run_done
from porelab.launch.provenance import RunOrigin
from tests.helpers import write_job


def make_image_rows(split, f1, rng):
    """A tenth of the pixels are defects, so marking every pixel gives an F1 of 2/11."""
    true_positives = (1000 * f1 * (1 + rng.normal(0, 0.02, 20) + rng.normal(0, 0.005))).astype(int).tolist()
    return [
        {"split": split, "image": f"{index}", "group": f"{index}", "image_label": True}
        | {"tp": tp, "fp": 1000 - tp, "fn": 1000 - tp, "tn": 8000 + tp}
        for index, tp in enumerate(true_positives)
    ]


def write_agent_tables(run_directory, score, rng):
    """A random policy's return is 300, and the best is 400."""
    episode_return = 300 + 100 * score + rng.normal(0, 0.5)
    rows = [{"phase": "train", "episode": episode, "episode_return": episode_return} for episode in range(1, 51)]
    rows += [{"phase": "greedy", "episode": 10, "episode_return": 350}]
    rows += [{"phase": "greedy", "episode": 50, "episode_return": episode_return}]
    run_directory.write_table("episodes", rows)
    run_directory.write_scalars([("random_return", 300, None), ("best_return", 400, None), ("parameters", 1, None)])


def write_confusion_table(run_directory, recall, rng):
    """Each pore class has this recall, and its other pixels are assigned to the next class."""
    rows = []
    for split in ("train", "val", "test"):
        for image in "abcdef":
            keys = {"split": split, "image": image, "group": image, "reference": "rule", "pores": 1}
            cells = [(0, 0, 100_000)]
            for index in (1, 2, 3):
                correct_count = int(1000 * recall + rng.integers(10))
                cells += [(index, index, correct_count), (index, index % 3 + 1, 1000 - correct_count)]
            rows += [
                keys | {"true_class": true, "predicted_class": predicted, "pixels": count, "voted_pixels": count}
                for true, predicted, count in cells
            ]
    run_directory.write_table("confusion", rows)


def write_store(directory, get_score, *blocks, get_validation_score=None, **job_settings):
    """Write a store for the job `blocks` in `directory`, and return its path.

    `get_score` returns a run's F1, normalized return or recall, from 0 to 1.
    """
    store, rng = Store(directory / "results"), np.random.default_rng(0)
    job = expand_job(write_job(directory, *blocks, **{"seeds": [0, 1, 2]} | job_settings), store)
    save_job(store, job)
    for run in job.runs:
        run_directory, score = store.get_run_directory(run.id), get_score(run)
        if run.spec.kind == "agent":
            write_agent_tables(run_directory, score, rng)
        elif run.spec.kind == "poretype":
            write_confusion_table(run_directory, score, rng)
        elif run.spec.kind != "gan":
            validation_rows = make_image_rows("val", (get_validation_score or get_score)(run), rng)
            run_directory.write_table("images", validation_rows + make_image_rows("test", score, rng))
        mark_run_done(run, run_directory, Progress(step=1, steps=1), RunOrigin())
    return store.root


def get_claim_rows(report_tables, claim):
    numbers = report_tables["claims"].numbers
    return numbers[numbers["claim"] == claim]

"""Generation of stores of any size, shaped like the paper's runs. The metrics are random, and only for timing."""

import os
from pathlib import Path
from unittest import mock

import numpy as np

from porelab import expand_job
from porelab.core.jobs import save_job
from porelab.core.storage.store import Progress, Store
from porelab.imaging.simulation.electron_optical import simulate_plate
from porelab.imaging.visualization.previews import generate_preview_rows
from porelab.launch.execute import mark_run_done
from porelab.launch.provenance import RunOrigin

MODELS = ["usamnet", "usamnet-no-uga", "usamnet-no-uncertainty", "usamnet-no-multitask", "unet"]
SEED_COUNT = 5


def create_random_store(directory: Path, run_count: int) -> Store:
    """Return a store in `directory` with about `run_count` runs of 50 epochs, 43 validation and 43 test images."""
    learning_rates = np.linspace(1e-4, 1e-2, max(1, run_count // (SEED_COUNT * len(MODELS)))).round(7).tolist()
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "job.toml").write_text(
        f'seeds = {list(range(SEED_COUNT))}\n[[runs]]\nkind = "segment"\n'
        f"grid.model = {MODELS}\ngrid.learning_rate = {learning_rates}"
    )
    store, rng = Store(directory / "results"), np.random.default_rng(0)
    job = expand_job(directory / "job.toml", store)
    save_job(store, job)
    image, mask = simulate_plate(0)[:2]
    views = {"image": image[::4, ::4], "mask": mask[::4, ::4], "prediction": mask[::4, ::4]}
    preview_rows = [
        row for role in (None, "best", "median", "worst") for row in generate_preview_rows("0", views, role)
    ]
    metric_columns = ["tp", "fp", "fn", "tn", "true_objects", "true_objects_found", "predicted_objects"]
    metric_columns += ["predicted_objects_right", "brier_sum", "psnr_db", "ssim"]
    calibration_rows = [
        {
            "split": "test",
            "quantity": quantity,
            "region": region,
            "low": lower_edge,
            "pixels": 99,
            "events": 9,
            "value_sum": 7,
        }
        for quantity, bin_count in (("probability", 10), ("uncertainty", 60))
        for region in ("all", "defects")
        for lower_edge in np.arange(bin_count) / bin_count
    ]
    history_rows = [
        {"step": step, "split": split, "metric": metric, "value": rng.random()}
        for step in range(1, 51)
        for split in ("train", "val")
        for metric in ("loss", "segmentation_loss", "f1", "learning_rate")
    ]
    with mock.patch.object(os, "fsync"):
        for run in job.runs:
            run_directory = store.get_run_directory(run.id)
            image_rows = (
                {"split": "val" if index < 43 else "test", "image": f"{index}.png", "group": f"{index}.png"}
                | {
                    "image_label": bool(index % 5),
                    "image_score": rng.random(),
                    **dict(zip(metric_columns, values, strict=True)),
                }
                for index, values in enumerate(rng.integers(1, 500, (86, len(metric_columns))).tolist())
            )
            for table, rows in (
                ("images", image_rows),
                ("calibration", calibration_rows),
                ("history", history_rows),
                ("previews", preview_rows),
            ):
                run_directory.write_table(table, rows)
            mark_run_done(run, run_directory, Progress(step=50, steps=50, wall_s=60), RunOrigin())
    return store

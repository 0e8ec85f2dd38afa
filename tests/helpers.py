"""Small data sets, jobs and runs for the tests."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
from PIL import Image

from porelab import expand_job, load
from porelab.core.context import RunContext
from porelab.core.jobs import save_job
from porelab.core.storage.store import Store
from porelab.launch.execute import execute_run
from porelab.launch.provenance import RunOrigin

REPOSITORY = Path(__file__).parents[1]
PORELAB_EXECUTABLE = str(Path(sys.executable).with_name("porelab"))
TINY_SEGMENT_BLOCK = {
    "kind": "segment",
    "data": "spots",
    "width": 4,
    "image_size": 32,
    "epochs": 2,
    "batch_size": 8,
    "recipe": "paper",
}


def generate_spots(seed, shape=(32, 32), is_clean=False):
    """Return an image of `shape` with dark discs on noise, and its mask. With `is_clean` it has no discs."""
    rng = np.random.default_rng(seed)
    rows, columns = np.indices(shape)
    mask = np.zeros(shape, bool)
    disc_count = 0 if is_clean else 1 + shape[0] * shape[1] // 600
    for _ in range(disc_count):
        mask |= np.hypot(rows - rng.integers(shape[0]), columns - rng.integers(shape[1])) < rng.uniform(2, 4)
    return (rng.normal(170, 15, shape) - 100 * mask).clip(0, 255).astype(np.uint8), mask


def save_image(path, pixels, **options):
    """Save `pixels` to `path` with Pillow's `options`, and return `path`. A Boolean mask is saved as 0 and 255."""
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.astype(np.uint8) * 255 if pixels.dtype == bool else pixels).save(path, **options)
    return path


def write_spots_dataset(
    directory, image_count=20, shape=(32, 32), first_seed=0, image_pattern="images/{}.png", mask_pattern="masks/{}.png"
):
    """Write `image_count` images and masks from `generate_spots` to `directory`, and return it.

    Every fifth image is clean.
    """
    for seed in range(first_seed, first_seed + image_count):
        pixels, mask = generate_spots(seed, shape, is_clean=seed % 5 == 4)
        save_image(directory / image_pattern.format(f"s{seed:03}"), pixels)
        save_image(directory / mask_pattern.format(f"s{seed:03}"), mask)
    return directory


def write_job(directory, *blocks, file_name="job.toml", **top_level_keys):
    """Write a job file with one `[[runs]]` table for each of `blocks`, and return its path.

    Keys may be dotted, as in `**{"grid.model": [...]}`. The data set "spots" is created if a block uses it.
    """

    def format_value(item):
        if isinstance(item, dict):
            return "{ " + ", ".join(f"{key} = {format_value(child)}" for key, child in item.items()) + " }"
        return json.dumps(str(item) if isinstance(item, Path) else item, ensure_ascii=False)

    def format_table(table):
        return "".join(f"{key} = {format_value(item)}\n" for key, item in table.items() if item is not None)

    if any(block.get("data") == "spots" for block in blocks):
        top_level_keys.setdefault("data", {"spots": "spots"})
        if top_level_keys["data"].get("spots") == "spots" and not (directory / "spots").exists():
            write_spots_dataset(directory / "spots")
    path = directory / file_name
    path.write_text(format_table(top_level_keys) + "".join(f"\n[[runs]]\n{format_table(block)}" for block in blocks))
    return path


def iterate_run_steps(run, store):
    """Return a generator that executes `run` in `store`, and yields its progress after each step."""
    store = Store.from_path(store)
    return execute_run(run, RunContext(store, store.get_run_directory(run.id)), RunOrigin())


def run_job_in_process(job_file, store, **options):
    """Expand `job_file` with `options`, execute its missing runs without Ray, and return the job."""
    job = expand_job(job_file, store, **options)
    save_job(Store.from_path(store), job)
    for run in job.list_missing_runs(Store.from_path(store)):
        list(iterate_run_steps(run, store))
    return job


def compute_grouped_f1(store, group_by="method", split="test"):
    """Return the pixel F1 on `split` for each value of the column `group_by` in `store`."""
    images = load(store, "images")
    counts = images[images["split"] == split].groupby(group_by)[["tp", "fp", "fn"]].sum()
    return 2 * counts.tp / (2 * counts.tp + counts.fp + counts.fn)


def run_porelab(*arguments, cwd, **options):
    """Run the porelab executable with `arguments` in `cwd`, and return the completed process."""
    return subprocess.run(
        [PORELAB_EXECUTABLE, *map(str, arguments)], cwd=cwd, capture_output=True, text=True, **options
    )


def measure_peak_memory_gb(*arguments, cwd):
    """Return the peak resident memory of a porelab command, which must succeed.

    A small intermediate process starts it, since a child inherits its parent's peak.
    """
    script = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    output = subprocess.check_output([sys.executable, "-c", script, PORELAB_EXECUTABLE, *map(str, arguments)], cwd=cwd)
    return int(output.split()[-1]) * 1024 / 1e9

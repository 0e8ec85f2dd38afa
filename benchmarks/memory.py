"""Benchmark of the peak host memory, without the page cache, of validating, decoding and training on 256 px images.

It needs about 200 KB of temporary disk per image. Training stops after `--steps` steps, which all need the same memory.
"""

import argparse
import multiprocessing
import tempfile
import time
from itertools import islice
from pathlib import Path

import cv2
import numpy as np
import psutil


def write_noise_dataset(directory: Path, training_image_count: int) -> None:
    """Write `training_image_count` training images of noise, and small other splits, with masks to `directory`."""
    rng = np.random.default_rng(0)
    mask_png = cv2.imencode(".png", cv2.circle(np.zeros((256, 256), np.uint8), (99, 99), 9, 255, cv2.FILLED))[
        1
    ].tobytes()
    for split, image_count in (("train", training_image_count), ("val", 16), ("test", 4)):
        (directory / split).mkdir(parents=True)
        for index in range(image_count):
            cv2.imwrite(
                str(directory / split / f"{index}.bmp"), np.frombuffer(rng.bytes(2**16), np.uint8).reshape(256, 256)
            )
            (directory / split / f"{index}_mask.png").write_bytes(mask_png)


def train_truncated_epoch(directory: Path, step_count: int) -> None:
    """Execute the run of `directory`'s job.toml, with each epoch limited to `step_count` batches."""
    import torch

    from porelab import expand_job
    from porelab.core.context import RunContext
    from porelab.core.storage.store import Store
    from porelab.segmentation.batches import BatchLoader
    from porelab.segmentation.runner import train_segmentation_network

    iter_all_batches = BatchLoader.iter_batches
    BatchLoader.iter_batches = lambda *arguments, **options: islice(iter_all_batches(*arguments, **options), step_count)
    store = Store(directory / "results")
    (run,) = expand_job(directory / "job.toml", store).runs
    device = "cuda" if torch.cuda.is_available() else "cpu"
    list(train_segmentation_network(run, RunContext(store, store.get_run_directory(run.id), device)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=int, nargs="*", default=[7147, 71470])
    parser.add_argument("--steps", type=int, default=4)
    options = parser.parse_args()
    for training_image_count in options.images:
        with tempfile.TemporaryDirectory() as temporary_directory:
            directory = Path(temporary_directory)
            write_noise_dataset(directory / "noise", training_image_count)
            (directory / "job.toml").write_text(
                'data.noise = "noise"\n[[runs]]\nkind = "segment"\ndata = "noise"\nrecipe = "paper"\nepochs = 1'
            )
            child = multiprocessing.get_context("spawn").Process(
                target=train_truncated_epoch, args=(directory, options.steps)
            )
            child.start()
            child_process, peak_bytes = psutil.Process(child.pid), 0
            while child.is_alive():
                memory = child_process.memory_info()
                peak_bytes = max(peak_bytes, memory.rss - memory.shared)
                time.sleep(0.02)
            assert child.exitcode == 0
            print(f"{training_image_count:,} training images: {peak_bytes / 1e9:.2f} GB", flush=True)


if __name__ == "__main__":
    main()

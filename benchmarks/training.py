"""Benchmark of complete U-SAMNet epochs (training, validation and checkpoint) against two eager PyTorch loops.

Each implementation runs in a separate process, and their epochs are interleaved. On a GPU this measures both the
compiled path and the V100 path (fp16, CUDA graphs, no torch.compile).
"""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from unittest import mock

import numpy as np
import plain_usamnet
import torch

from porelab import expand_job
from porelab.core.context import RunContext
from porelab.core.files import write_atomically
from porelab.core.storage.store import Store
from porelab.core.storage.table_loading import read_table
from porelab.fitting import hardware
from porelab.imaging.io.encoding import convert_to_uint8, encode_png
from porelab.imaging.simulation.electron_optical import simulate_plate
from porelab.imaging.simulation.registry import SIMULATED_MARKER_NAME
from porelab.segmentation.batches import open_training_pack
from porelab.segmentation.network_loading import build_network
from porelab.segmentation.runner import train_segmentation_network

BASELINE_NAMES = ["plain", "tuned by hand"]
CODE_PATHS_BY_DEVICE = {"cuda": ["GPU, compiled", "GPU, V100 path"], "cpu": ["CPU", "CPU without bf16"]}


def iter_epochs(name: str, directory: Path, options: argparse.Namespace) -> Iterator[tuple[float, str]]:
    """Train implementation `name` on the job in `directory`, and yield each epoch's loss and hardware label."""
    store = Store(directory / name)
    (run,) = expand_job(directory / "job.toml", store).runs
    context = RunContext(store, store.get_run_directory(run.id), options.device, options.threads)
    if name in BASELINE_NAMES:
        torch.set_num_threads(options.threads)
        torch.backends.cudnn.benchmark = name != "plain"
        packs = [open_training_pack(run.spec, run.data, split, context) for split in ("train", "val")]
        pairs = [
            torch.from_numpy(np.array([pack.get_normalized_pair(index) for index in range(len(pack))], np.float32))
            for pack in packs
        ]
        torch.manual_seed(run.spec.seed)
        initial_network, network = build_network(run), plain_usamnet.PlainUSAMNet(options.width)
        for source, destination in zip(initial_network.parameters(), network.parameters(), strict=True):
            destination.data.copy_(source)
        losses = plain_usamnet.train_epochs(network, *pairs, options.device, directory / f"{name}.pt", name != "plain")
        yield from ((loss, "fp32" if name == "plain" else "half precision") for loss in losses)
    # Unlike an assignment, `patch.object` raises if the attribute does not exist.
    mock.patch.object(hardware, "MIN_PIXELS_TO_COMPILE", 0).start()
    if name == "CPU without bf16":
        fp32_hardware = replace(hardware.configure_hardware("cpu", options.threads), dtype=torch.float32)
        mock.patch.object(hardware, "configure_hardware", return_value=fp32_hardware).start()
    if name == "GPU, V100 path":
        v100_features = hardware.get_gpu_features((7, 0))
        mock.patch.object(hardware, "get_gpu_features", return_value=v100_features).start()
    for progress in train_segmentation_network(run, context):
        if progress.step:
            rows = read_table(store, "history", [run.id]).to_pylist()
            yield (
                [row["value"] for row in rows if (row["split"], row["metric"]) == ("train", "loss")][-1],
                progress.device,
            )


def serve_epochs(name: str, directory: Path, options: argparse.Namespace, pipe: Connection) -> None:
    """Train one epoch of `name` for each True received on `pipe`, and reply with its seconds, loss and hardware."""
    epochs = iter_epochs(name, directory, options)
    pipe.send("imported")
    while pipe.recv():
        start = time.perf_counter()
        loss, device = next(epochs)
        pipe.send((time.perf_counter() - start, loss, device))


def write_plate_dataset(directory: Path, training_image_count: int) -> None:
    """Write `training_image_count` simulated plates to `directory`, and an eighth as many for each other split."""
    write_atomically(directory / SIMULATED_MARKER_NAME, "")
    splits = (
        ["train"] * training_image_count
        + ["val"] * max(1, training_image_count // 8)
        + ["test"] * max(1, training_image_count // 8)
    )
    for index, split in enumerate(splits):
        for kind, pixels in zip(("images", "masks"), simulate_plate(index), strict=False):
            write_atomically(directory / split / kind / f"{index}.png", encode_png(convert_to_uint8(pixels)))


def main() -> None:
    has_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=CODE_PATHS_BY_DEVICE, default="cuda" if has_gpu else "cpu")
    parser.add_argument(
        "--images", type=int, default=340 if has_gpu else 8, help="training images, each in four rotations"
    )
    parser.add_argument(
        "--epochs", type=int, default=10 if has_gpu else 3, help="timed epochs, after one warm-up epoch"
    )
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--size", type=int, default=256)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    options = parser.parse_args()

    spawn_context, names = (
        multiprocessing.get_context("spawn"),
        [*BASELINE_NAMES, *CODE_PATHS_BY_DEVICE[options.device]],
    )
    if options.device == "cpu" and hardware.configure_hardware("cpu", options.threads).dtype != torch.bfloat16:
        names = ["plain", "CPU without bf16"]  # Emulated bf16 would be an unfairly slow baseline.
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        write_plate_dataset(directory / "plates", options.images)
        settings = (
            f"recipe = 'paper'\nwidth = {options.width}\nimage_size = {options.size}\nepochs = {options.epochs + 1}"
        )
        (directory / "job.toml").write_text(
            f'data.plates = "plates"\n[[runs]]\nkind = "segment"\ndata = "plates"\n{settings}'
        )
        pipes, results = {}, {name: [] for name in names}
        for name in names:
            pipes[name], child_connection = spawn_context.Pipe()
            spawn_context.Process(target=serve_epochs, args=(name, directory, options, child_connection)).start()
            child_connection.close()
            pipes[name].recv()
        for _ in range(options.epochs + 1):
            for name, pipe in pipes.items():
                pipe.send(True)
                results[name].append(pipe.recv())
        for pipe in pipes.values():
            pipe.send(False)

    print(vars(options))
    median_seconds = {name: statistics.median(seconds for seconds, _, _ in rows[1:]) for name, rows in results.items()}
    for name, rows in results.items():
        max_loss_difference = max(
            abs(row[1] / plain_row[1] - 1) for row, plain_row in zip(rows, results["plain"], strict=True)
        )
        ratios = ", ".join(
            f"{median_seconds[baseline] / median_seconds[name]:.2f}x {baseline}"
            for baseline in BASELINE_NAMES
            if baseline in median_seconds
        )
        print(f"{name} [{rows[0][2]}]: {4 * options.images / median_seconds[name]:.2f} images/s, {ratios}")
        print(f"  set-up and first epoch {rows[0][0]:.1f} s, later epochs {median_seconds[name]:.1f} s")
        print(f"  loss {' '.join(f'{loss:.3f}' for _, loss, _ in rows)} (at most {max_loss_difference:.1%} from plain)")
    for name in (name for device, paths in CODE_PATHS_BY_DEVICE.items() if device != options.device for name in paths):
        print(f"{name}: not measured")


if __name__ == "__main__":
    main()

"""End-to-end benchmark of the ablation at five seeds: `porelab run` against a script that trains sequentially."""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import plain_usamnet
import torch
from PIL import Image
from processes import PORELAB_COMMAND, measure_process
from torch.nn import functional
from training import write_plate_dataset

from porelab.segmentation.models.blocks import initialize_prior_bias

VARIANTS = ["usamnet", "usamnet-no-uga", "usamnet-no-uncertainty", "usamnet-no-multitask", "usamnet-no-denoising"]


def run_baseline_sweep(dataset_directory: Path, options: argparse.Namespace, device: str) -> None:
    """Train each of `options.variants` and each seed sequentially on `dataset_directory`, and print the test F1."""

    def load_pairs(split: str) -> torch.Tensor:
        names = sorted(path.name for path in (dataset_directory / split / "images").iterdir())
        pixels = [
            [np.asarray(Image.open(dataset_directory / split / kind / name)) for kind in ("images", "masks")]
            for name in names
        ]
        return torch.from_numpy(np.array(pixels, np.float32) / 255)

    training_pairs, validation_pairs = (
        functional.interpolate(load_pairs(split), options.size, mode="area") for split in ("train", "val")
    )
    test_pairs = load_pairs("test").to(device)
    for variant in options.variants:
        f1_scores = []
        for seed in range(options.seeds):
            torch.manual_seed(seed)
            network = plain_usamnet.PlainUSAMNet(options.width, variant)
            initialize_prior_bias(network.segment)
            epochs = plain_usamnet.train_epochs(
                network, training_pairs, validation_pairs, device, dataset_directory.parent / "plain.pt"
            )
            for _ in range(options.epochs):
                next(epochs)
            with torch.no_grad():
                probabilities = [
                    network.predict_maps(functional.interpolate(batch, options.size, mode="area"))[0]
                    for batch in test_pairs[:, :1].split(16)
                ]
            predicted_masks = (
                functional.interpolate(torch.cat(probabilities), test_pairs.shape[-1], mode="bilinear") >= 0.5
            )
            ground_truth = test_pairs[:, 1:] > 0.5
            f1_scores.append(
                (2 * (predicted_masks & ground_truth).sum() / (predicted_masks.sum() + ground_truth.sum())).item()
            )
        print(f"{variant}: F1 {100 * np.mean(f1_scores):.1f} ± {100 * np.std(f1_scores, ddof=1):.1f}")


def main() -> None:
    has_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    for name, gpu_default, cpu_default in (
        ("images", 340, 32),
        ("epochs", 10, 3),
        ("width", 64, 16),
        ("size", 256, 64),
        ("seeds", 5, 5),
    ):
        parser.add_argument(f"--{name}", type=int, default=gpu_default if has_gpu else cpu_default)
    parser.add_argument("--variants", nargs="+", default=VARIANTS)
    parser.add_argument("--runs-per-gpu", type=int, default=1)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        write_plate_dataset(directory / "plates", options.images)
        (directory / "job.toml").write_text(
            f'seeds = {list(range(options.seeds))}\ndata.plates = "plates"\n'
            f"resources.runs_per_gpu = {options.runs_per_gpu}\n"
            f'[[runs]]\nkind = "segment"\ndata = "plates"\nrecipe = "paper"\ngrid.model = {options.variants}\n'
            f"width = {options.width}\nimage_size = {options.size}\nepochs = {options.epochs}"
        )
        porelab_seconds, _, output_words = measure_process([*PORELAB_COMMAND, "run", "job.toml"], directory)
        start = time.perf_counter()
        run_baseline_sweep(directory / "plates", options, "cuda" if has_gpu else "cpu")
        baseline_seconds = time.perf_counter() - start
    print(" ".join(output_words), vars(options), sep="\n")
    print(
        f"Plain, without its imports: {baseline_seconds:.0f} s; porelab run: {porelab_seconds:.0f} s; "
        f"{baseline_seconds / porelab_seconds:.2f}x"
    )


if __name__ == "__main__":
    main()

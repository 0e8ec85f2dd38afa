"""Benchmark of `pores` and `predict` on a section of 20,000 x 20,000 px: time, peak memory and tiling artifacts."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image
from processes import PORELAB_COMMAND, measure_process

from porelab.imaging.simulation.micrographs import simulate_section

SECTION_SIZE_PX = 20_000
PERIOD_PX = 500


def train_small_network(directory: Path) -> Path:
    """Train a network of width 8 on simulated micrographs in `directory`, and return its run directory."""
    settings = 'recipe = "tuned"\nwidth = 8\ncrop_size = 256\npatch_size = 64\nepochs = 30\ntest_flips = false'
    (directory / "job.toml").write_text(f'[[runs]]\nkind = "segment"\ndata = "simulated-micrographs"\n{settings}')
    measure_process([*PORELAB_COMMAND, "run", "job.toml"], directory)
    return next((directory / "results" / "runs").iterdir())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--commands", nargs="*", default=["pores", "predict"])
    parser.add_argument(
        "--formats",
        nargs="*",
        default=["16-bit", "color"],
        help="any of 16-bit, color and 8-bit, which needs least memory",
    )
    options = parser.parse_args()
    rng = np.random.default_rng(0)
    rows, columns = np.indices((PERIOD_PX, PERIOD_PX))
    tile = simulate_section(0)[0].mean() + rng.normal(0, 4, rows.shape)
    discs = [(70 + 120 * x, 70 + 120 * y, 3 + x + 2 * y) for x in range(4) for y in range(4)]
    for x, y, radius in discs:
        tile[np.hypot(columns - x, rows - y) < radius] *= 0.15
    tiles_by_format = {"8-bit": tile.astype(np.uint8), "16-bit": (257 * tile).astype(np.uint16)}
    tiles_by_format["color"] = np.dstack([tiles_by_format["8-bit"]] * 3)
    repeat_count = SECTION_SIZE_PX // PERIOD_PX
    for pixel_format in options.formats:
        with tempfile.TemporaryDirectory() as temporary_directory:
            directory = Path(temporary_directory)
            Image.fromarray(
                np.tile(
                    tiles_by_format[pixel_format], (repeat_count, repeat_count, 1)[: tiles_by_format[pixel_format].ndim]
                )
            ).save(directory / "a.tif")
            for command_name in options.commands:
                command = (
                    [command_name, train_small_network(directory)] if command_name == "predict" else [command_name]
                )
                seconds, peak_mb, _ = measure_process(
                    [*PORELAB_COMMAND, *command, "a.tif", "--pixel-size=2", "--out", command_name], directory
                )
                pores = pd.read_parquet(directory / command_name / "pores.parquet")
                # A disc that is split at a tile boundary, or detected in two tiles, matches more than one pore.
                tile_indices = pd.DataFrame({"x": pores.x_px // PERIOD_PX, "y": pores.y_px // PERIOD_PX})
                disc_matches = [
                    np.hypot(pores.x_px % PERIOD_PX - x, pores.y_px % PERIOD_PX - y) < radius + 2
                    for x, y, radius in discs
                ]
                unique_match_count = sum(
                    (tile_indices[is_match].value_counts() == 1).sum() for is_match in disc_matches
                )
                print(
                    f"{command_name}, {pixel_format}: {seconds:.0f} s, {peak_mb:,.0f} MB; {len(pores):,} pores, ",
                    end="",
                )
                print(
                    f"and {unique_match_count:,} of the {len(discs) * repeat_count**2:,} "
                    "synthetic pores detected exactly once",
                    flush=True,
                )


if __name__ == "__main__":
    main()

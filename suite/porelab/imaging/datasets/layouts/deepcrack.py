"""The DeepCrack layout as downloaded: train_img, train_lab, test_img and test_lab."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from porelab.core.errors import InputError
from porelab.imaging.datasets.layouts.matching import pair_directories
from porelab.imaging.datasets.layouts.pairs import ImageMaskPair, list_subdirectories


def matches_layout(root: Path) -> bool:
    """Return whether `root` contains train_img or test_img."""
    return not list_subdirectories(root).keys().isdisjoint(["train_img", "test_img"])


def find_pairs(root: Path, must_be_complete: bool) -> Iterator[ImageMaskPair]:
    """Yield the pairs under `root`, grouped by photograph.

    Raise `InputError` for a missing directory. Unless `must_be_complete`, a split without images is skipped.
    """
    directories = list_subdirectories(root)
    for split in ("train", "test"):
        if not must_be_complete and f"{split}_img" not in directories:
            continue
        for name in (f"{split}_img", f"{split}_lab"):
            if name not in directories:
                raise InputError(f"{root} has the DeepCrack layout, but the directory {name} is missing.")
        for pair in pair_directories(directories[f"{split}_img"], directories[f"{split}_lab"], split):
            # Crops of one photograph share the stem before the hyphen.
            yield replace(pair, group=pair.image_path.stem.partition("-")[0])

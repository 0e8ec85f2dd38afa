"""Detection of the files in a directory that are masks of other files in it."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from porelab.core.specs.poretypes import PoreDetectionSettings
from porelab.imaging.datasets.layouts.naming import (
    CHANNEL_SUFFIX,
    MASK_DIRECTORY_NAMES,
    MASK_SUFFIX,
    has_mask_affix,
    is_in_mask_directory,
    normalize_stem,
)
from porelab.imaging.datasets.layouts.pairs import group_by_stem
from porelab.imaging.labels.page_masks import extract_page_mask
from porelab.imaging.labels.pages import read_page

MASK_DIRECTORY_PATTERN = re.compile("|".join([*MASK_DIRECTORY_NAMES, "train_lab", "test_lab"]))


def find_paired_masks(paths: Iterable[Path], root: Path) -> set[Path]:
    """Return the masks among `paths`, in any supported layout under `root`. A mask's image must be in `paths` too."""
    paths_by_stem = group_by_stem(paths, root)
    # A key is a path without one directory name, so that masks/a/x matches both images/a/x and a/x.
    image_keys: set[tuple[str, str]] = set()
    mask_keys: dict[str, set[tuple[str, str]]] = {}
    for stem in paths_by_stem:
        parts = stem.split("/")
        keys = [("/".join(parts[:index]), "/".join(parts[index + 1 :])) for index in range(len(parts) - 1)]
        mask_keys[stem] = {
            key for key, name in zip(keys, parts, strict=False) if MASK_DIRECTORY_PATTERN.fullmatch(name)
        }
        if not mask_keys[stem]:
            image_keys.update(keys)
            image_keys.update(("/".join(parts[:index]), "/".join(parts[index:])) for index in range(len(parts)))
    names_by_stem = {stem: normalize_stem(stem.rpartition("/")[2]) for stem in paths_by_stem}
    candidate_stems = {stem for stem in paths_by_stem if has_mask_affix(stem) or is_in_mask_directory(stem)}
    image_names = {name for stem, name in names_by_stem.items() if stem not in candidate_stems}
    image_names |= {CHANNEL_SUFFIX.sub("", name) for name in image_names}
    masks: set[Path] = set()
    for stem, stem_paths in paths_by_stem.items():
        keys_without_suffix = {(prefix, MASK_SUFFIX.sub("", rest)) for prefix, rest in mask_keys[stem]}
        has_adjacent_image = MASK_SUFFIX.search(stem) and MASK_SUFFIX.sub("", stem) in paths_by_stem
        if has_adjacent_image or not image_keys.isdisjoint(mask_keys[stem] | keys_without_suffix):
            masks.update(stem_paths)
        elif stem in candidate_stems and names_by_stem[stem] in image_names:
            masks.update(filter(_has_mask_content, stem_paths))
        elif any(path.suffix.lower() in (".jpg", ".jpeg") for path in stem_paths):
            masks.update(path for path in stem_paths if path.suffix.lower() == ".png" and _has_mask_content(path))
    return masks


def _has_mask_content(path: Path) -> bool:
    """x.png beside x.jpg, or x_seg.png beside x.png, may also be a second image, so its content decides."""
    with suppress(Exception):  # An unreadable file stays an input, and is reported when it is processed.
        return extract_page_mask(read_page(path), PoreDetectionSettings()) is not None
    return False

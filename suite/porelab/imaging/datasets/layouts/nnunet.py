"""nnU-Net's raw layout: imagesTr, labelsTr, optionally imagesTs and labelsTs, and dataset.json."""

from pathlib import Path

from porelab.core.errors import InputError
from porelab.core.specs.base import BACKGROUND_MEANING
from porelab.imaging.datasets.layouts.matching import build_pair, match_masks
from porelab.imaging.datasets.layouts.metadata import (
    normalize_class_name,
    read_json_object,
    report_malformed_file,
    set_classes,
)
from porelab.imaging.datasets.layouts.naming import CHANNEL_SUFFIX
from porelab.imaging.datasets.layouts.pairs import (
    ImageMaskPair,
    find_image_files,
    group_by_stem,
    list_subdirectories,
)
from porelab.imaging.io.decoding import VOLUME_SUFFIXES, read_page_headers


def matches_layout(root: Path) -> bool:
    """Return whether `root` contains imagesTr."""
    return "imagestr" in list_subdirectories(root)


def find_pairs(root: Path) -> list[ImageMaskPair]:
    """Return the pairs under `root`. imagesTs is the test split if labelsTs has files, and is not used otherwise.

    Raise `InputError` for a missing file, several channels, or a volume of several slices.
    """
    directories = list_subdirectories(root)
    if "labelstr" not in directories:
        raise InputError(f"{root} has nnU-Net's layout, but the directory labelsTr is missing.")
    has_test_split = {"imagests", "labelsts"} <= directories.keys() and any(find_image_files(directories["labelsts"]))
    pairs = []
    for suffix, split in ({"tr": "train", "ts": "test"} if has_test_split else {"tr": None}).items():
        image_directory, label_directory = directories[f"images{suffix}"], directories[f"labels{suffix}"]
        masks = group_by_stem(find_image_files(label_directory), label_directory)
        images: dict[str, list[Path]] = {}
        for stem, paths in group_by_stem(_list_planar_images(image_directory), image_directory).items():
            case_name = stem if stem in masks else CHANNEL_SUFFIX.sub("", stem)
            if case_name in images:
                raise InputError(
                    f"{images[case_name][0]} and {paths[0]} are two channels of one case, but porelab reads one "
                    "channel. Keep only the files of one channel."
                )
            images[case_name] = paths
        pairs += [build_pair(path, mask, image_directory, split) for path, mask in match_masks(images, masks).items()]
    return set_classes(pairs, _read_class_names(root / "dataset.json"))


def _list_planar_images(directory: Path) -> list[Path]:
    paths = list(find_image_files(directory))
    for path in paths:
        if path.name.lower().endswith(VOLUME_SUFFIXES) and (slice_count := len(read_page_headers(path))) > 1:
            raise InputError(
                f"{path} is a 3D volume of {slice_count} slices, but a data set consists of 2D images. Save each "
                "slice of the images and labels as PNG or TIFF."
            )
    return paths


def _read_class_names(path: Path) -> dict[int, str] | None:
    """Return the name of each label value. A value in several regions is named after the smallest."""
    labels = read_json_object(path).get("labels") if path.exists() else None
    if not labels:
        return None
    with report_malformed_file(path, "nnU-Net metadata"):
        # Version 1 maps values to names, and version 2 names to values.
        is_version_1 = all(key.isdigit() and isinstance(name, str) for key, name in labels.items())
        entries = [(name, key) for key, name in labels.items()] if is_version_1 else labels.items()
        regions = [(name, values if isinstance(values, list) else [values]) for name, values in entries]
        regions.sort(key=lambda region: -len(region[1]))
        names = {int(value): normalize_class_name(name) for name, values in regions for value in values}
    return dict(sorted((names | {0: BACKGROUND_MEANING}).items()))

"""The MVTec AD layout: train/good, test/CLASS, and ground_truth/CLASS for the defective classes."""

from pathlib import Path

from porelab.imaging.datasets.layouts.matching import match_masks
from porelab.imaging.datasets.layouts.naming import CLEAN_DIRECTORY_PATTERN, SPLITS_BY_DIRECTORY_NAME
from porelab.imaging.datasets.layouts.pairs import (
    ImageMaskPair,
    find_image_files,
    format_relative_path,
    group_by_stem,
    list_subdirectories,
)


def find_category_directories(root: Path) -> list[Path]:
    """Return `root` if it has this layout, or its subdirectories if all of them have it."""
    if _matches_layout(root):
        return [root]
    subdirectories = list(list_subdirectories(root).values())
    return subdirectories if all(map(_matches_layout, subdirectories)) else []


def find_pairs(root: Path, category_directories: list[Path]) -> list[ImageMaskPair]:
    """Return the pairs of `category_directories`, without a split. Raise `InputError` if a file has no counterpart.

    The given split serves anomaly detection: its training images are all clean, so no segmenter can learn from it.
    A name starts with the class, as in crack/test_000.png, so that the new split is stratified.
    """
    pairs = []
    for category_directory in category_directories:
        directories = list_subdirectories(category_directory)
        masks = group_by_stem(find_image_files(directories["ground_truth"]), directories["ground_truth"])
        for directory_name in directories.keys() & SPLITS_BY_DIRECTORY_NAME.keys():
            directory = directories[directory_name]
            images = group_by_stem(find_image_files(directory), directory)
            for image_path, mask_source in match_masks(images, masks if directory_name == "test" else {}).items():
                class_name, separator, file_name = format_relative_path(image_path, directory).rpartition("/")
                prefix = format_relative_path(directory, root).replace("/", "_")
                name = f"{class_name}{separator}{prefix}_{file_name}"
                pairs.append(ImageMaskPair(name, image_path, mask_source, split=None, group=name.partition("/")[0]))
    return pairs


def _matches_layout(directory: Path) -> bool:
    directories = list_subdirectories(directory)
    return {"test", "ground_truth"} <= directories.keys() and (
        "test" not in list_subdirectories(directories["ground_truth"])
        and ("train" not in directories or _has_only_clean_classes(directories["train"]))
    )


def _has_only_clean_classes(directory: Path) -> bool:
    return all(map(CLEAN_DIRECTORY_PATTERN.fullmatch, list_subdirectories(directory)))

"""The Pascal VOC layout, as CVAT and Labelme export it too: JPEGImages beside SegmentationClass."""

from collections import defaultdict
from pathlib import Path

from porelab.core.errors import InputError
from porelab.core.specs.base import BACKGROUND_MEANING, IGNORE_MEANING
from porelab.imaging.datasets.layouts.matching import build_pair, match_masks, resolve_listed_splits
from porelab.imaging.datasets.layouts.metadata import (
    IGNORE_VALUE,
    assign_class_values,
    normalize_class_name,
    read_lines,
    report_malformed_file,
    set_classes,
)
from porelab.imaging.datasets.layouts.naming import IMAGE_DIRECTORY_NAMES, find_split
from porelab.imaging.datasets.layouts.pairs import (
    Color,
    ImageMaskPair,
    find_image_files,
    group_by_stem,
    list_subdirectories,
)

BOUNDARY_COLOR = (224, 224, 192)
"""The color of index 255 in VOC's palette, which marks ignored pixels."""


def matches_layout(root: Path) -> bool:
    """Return whether `root` contains SegmentationClass."""
    return "segmentationclass" in list_subdirectories(root)


def find_pairs(root: Path) -> list[ImageMaskPair]:
    """Return a pair for each mask under `root`. VOC has images without masks, which are not used.

    If ImageSets/Segmentation lists splits, only their images are used. Raise `InputError` for a missing image, or a
    missing mask of a listed image.
    """
    directories = list_subdirectories(root)
    image_directory = next(filter(None, map(directories.get, ("jpegimages", *IMAGE_DIRECTORY_NAMES))), None)
    if not image_directory:
        raise InputError(f"{root} has the Pascal VOC layout, but JPEGImages is missing. Export the images too.")
    # Labelme 5.3 and earlier fill SegmentationClass with NumPy files.
    mask_directory = directories.get("segmentationclasspng", directories["segmentationclass"])
    images = group_by_stem(find_image_files(image_directory), image_directory)
    masks = group_by_stem(find_image_files(mask_directory), mask_directory)
    splits = resolve_listed_splits(_read_split_lists(root, images))
    labeled_images = {stem: paths for stem, paths in images.items() if stem in masks or paths[0] in splits}
    pairs = [
        build_pair(image_path, mask_path, image_directory, splits.get(image_path))
        for image_path, mask_path in match_masks(labeled_images, masks).items()
        if image_path in splits or not splits
    ]
    if (path := root / "labelmap.txt").exists():
        return set_classes(pairs, *_read_label_map(path))
    if (path := root / "class_names.txt").exists():
        names = dict(enumerate(map(normalize_class_name, read_lines(path))))
        return set_classes(pairs, names | {0: BACKGROUND_MEANING, IGNORE_VALUE: IGNORE_MEANING})
    return pairs


def _read_split_lists(root: Path, images: dict[str, list[Path]]) -> dict[str, list[Path]]:
    paths_by_split: dict[str, list[Path]] = defaultdict(list)
    for list_path in sorted(root.glob("ImageSets/Segmentation/*.txt")):
        if split := find_split([list_path.stem]):
            for name in read_lines(list_path):
                if name.lower() not in images:
                    raise InputError(f"{list_path} lists {name}, which has no image. Add it, or remove the line.")
                paths_by_split[split] += images[name.lower()]
    return paths_by_split


def _read_label_map(path: Path) -> tuple[dict[int, str], dict[Color, int]]:
    """Return the name of each class value, and the value of each color, from rows such as `pore:255,0,0::`."""
    names_by_color: dict[Color, str] = {}
    with report_malformed_file(path, "label map text"):
        for line in read_lines(path):
            name, color_text, *_ = line.split(":")
            red, green, blue = map(int, color_text.split(","))
            if (red, green, blue) in names_by_color:
                raise ValueError(f"two classes have the color {color_text}")
            names_by_color[red, green, blue] = normalize_class_name(name)
    if BACKGROUND_MEANING not in names_by_color.values():
        names_by_color.setdefault((0, 0, 0), BACKGROUND_MEANING)
    names_by_color.setdefault(BOUNDARY_COLOR, IGNORE_MEANING)
    values = assign_class_values(names_by_color.values())
    colors = {color: values[name] for color, name in names_by_color.items()}
    return {value: name for name, value in values.items()}, colors

"""Detection of a data directory's layout, and listing of its image-mask pairs."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from porelab.core.errors import InputError, join_truncated
from porelab.core.specs.base import DataSelection
from porelab.imaging.datasets.layouts import coco, dagm, deepcrack, directories, labelme, mvtec, nnunet, voc, yolo
from porelab.imaging.datasets.layouts.matching import ImageLocator
from porelab.imaging.datasets.layouts.metadata import read_json_object, read_roboflow_classes, read_text, set_classes
from porelab.imaging.datasets.layouts.paired_masks import find_paired_masks
from porelab.imaging.datasets.layouts.pairs import (
    ImageMaskPair,
    find_files,
    format_relative_path,
    list_subdirectories,
    select_image_files,
)
from porelab.imaging.datasets.review import REVIEW_FILE_NAME
from porelab.imaging.io.unread_files import UNSUPPORTED_IMAGE_SUFFIXES
from porelab.imaging.labels.vector_annotations import VectorAnnotation

USER_LAYOUT = "images and masks"
PUBLIC_LAYOUTS = ("DAGM", "DeepCrack")
ANNOTATION_SUFFIXES = (".json", ".geojson", ".xml", ".roi", ".npy", ".npz", ".mat")
METADATA_NAMES = ("dataset.json", "notes.json")


def is_user_layout(layout: str) -> bool:
    """Return whether `layout`, a name from `find_pairs`, holds a user's own data and not a public benchmark."""
    return layout not in PUBLIC_LAYOUTS


def find_pairs(root: Path, selection: DataSelection, must_be_complete: bool = True) -> tuple[str, list[ImageMaskPair]]:
    """Return the name of the layout of `root`, and its pairs sorted by name.

    Raise `InputError` if it has no valid layout, or is only part of a public data set and `must_be_complete`.
    """
    if not root.is_dir():
        raise InputError(f"The data directory {root} does not exist. Correct its path in [data] or in --data.")
    pairs: Iterable[ImageMaskPair]
    if class_directories := dagm.find_class_directories(root):
        layout, pairs = "DAGM", dagm.find_pairs(class_directories, selection.classes)
    elif selection.classes:
        raise InputError(f"`classes` selects among DAGM's classes, but {root} has no directory such as Class1.")
    elif deepcrack.matches_layout(root):
        layout, pairs = "DeepCrack", deepcrack.find_pairs(root, must_be_complete)
    else:
        layout, pairs = _find_user_pairs(root, selection)
    sorted_pairs = sorted(pairs, key=lambda pair: pair.name)
    if not sorted_pairs:
        raise InputError(
            f"{root} contains no data set. porelab expects images/ beside masks/, or x_mask.png beside x.png, with or "
            "without train/, val/ and test/; a Labelme, COCO, YOLO, Pascal VOC or nnU-Net export with its images; or "
            "DeepCrack or DAGM as downloaded."
        )
    return layout, sorted_pairs


def find_unread_files(root: Path, pairs: Iterable[ImageMaskPair] | None = None) -> list[Path]:
    """Return the files under `root` that look like image data or annotations, but belong to none of `pairs`.

    `pairs` defaults to all pairs of `root`; in that case, raise `InputError` if it has no valid layout.
    """
    if dagm.find_class_directories(root):
        return []  # Its label files account for every image, and the job leaves classes out on purpose.
    if pairs is None:
        _, pairs = find_pairs(root, DataSelection(sections=True), must_be_complete=False)
    used_paths: set[object] = set()
    for pair in pairs:
        source = pair.mask_source
        used_paths |= {pair.image_path, source.path if isinstance(source, VectorAnnotation) else source}
    unused_paths = [path for path in find_files(root) if path not in used_paths]
    if (root / REVIEW_FILE_NAME).exists():  # `data annotate` writes previews beside the data.
        unused_paths = [path for path in unused_paths if not path.is_relative_to(root / "overlays")]
    image_paths = set(select_image_files(unused_paths))
    return [path for path in unused_paths if path in image_paths or _is_non_image_data(path)]


def _find_user_pairs(root: Path, selection: DataSelection) -> tuple[str, list[ImageMaskPair]]:
    """Return the layout and the pairs of a user's data. Mask files have priority over vector annotations."""
    export_directory = _find_export_directory(root)
    for layout, module in (("nnU-Net", nnunet), ("Pascal VOC", voc)):
        if module.matches_layout(export_directory) and (pairs := module.find_pairs(export_directory)):
            return layout, pairs
    if category_directories := mvtec.find_category_directories(root):
        return "MVTec AD", mvtec.find_pairs(root, category_directories)
    paths = list(find_files(root))
    image_paths = select_image_files(paths)
    has_text_files = any(path.suffix.lower() in (".json", ".txt") for path in paths)
    if has_text_files and not find_paired_masks(image_paths, root):
        layout, pairs = _find_annotated_pairs(root, paths)
        if pairs:
            return layout, pairs
    if selection.sections and not directories.has_masks(root):
        return USER_LAYOUT, list(directories.find_unlabeled_images(root))
    try:
        pairs = list(directories.find_pairs(root))
    except InputError as error:
        if unread_names := [format_relative_path(path, root) for path in paths if _is_non_image_data(path)]:
            raise InputError(f"{error} These files were not read: {join_truncated(unread_names)}.") from None
        raise
    class_names = read_roboflow_classes(paths)
    return USER_LAYOUT, set_classes(pairs, class_names) if class_names else pairs


def _find_export_directory(root: Path) -> Path:
    """Return `root`, or the directory that it wraps, as VOCdevkit wraps VOC2012 and nnUNet_raw wraps Dataset001."""
    subdirectories = list(list_subdirectories(root).values())
    is_export = nnunet.matches_layout(root) or voc.matches_layout(root)
    return subdirectories[0] if len(subdirectories) == 1 and not is_export else root


def _find_annotated_pairs(root: Path, paths: Sequence[Path]) -> tuple[str, list[ImageMaskPair]]:
    """Return the first format of COCO, Labelme and YOLO that `paths` hold, and its pairs; no pairs if there is none."""
    documents = {path: _read_annotation_document(path) for path in paths if path.suffix.lower() == ".json"}
    for module in (coco, labelme):
        if matches := {path: document for path, document in documents.items() if module.matches_document(document)}:
            return module.FORMAT_NAME, module.find_pairs(root, matches, ImageLocator(root, select_image_files(paths)))
    return yolo.FORMAT_NAME, yolo.find_pairs(root, paths)


def _read_annotation_document(path: Path) -> dict[str, Any]:
    """Return the JSON object in `path`; empty for an unrelated file, which need not be valid JSON."""
    if not re.search(r'"(shapes|images|annotations)"\s*:', read_text(path)):
        return {}
    # Labelme embeds a copy of each image, which would stay in memory.
    return read_json_object(path) | {"imageData": None}


def _is_non_image_data(path: Path) -> bool:
    """Return whether `path` looks like an annotation, or like image data in an unsupported format."""
    has_data_suffix = path.suffix.lower() in ANNOTATION_SUFFIXES + UNSUPPORTED_IMAGE_SUFFIXES
    return (has_data_suffix and path.name not in METADATA_NAMES) or yolo.has_label_rows(path)

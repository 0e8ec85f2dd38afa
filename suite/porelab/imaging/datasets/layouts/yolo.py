"""YOLO polygons as Ultralytics, Roboflow, CVAT and Label Studio lay them out: one text file for each image."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from porelab.core.errors import InputError, join_truncated
from porelab.imaging.datasets.layouts.matching import ImageLocator, build_pairs, resolve_listed_splits
from porelab.imaging.datasets.layouts.metadata import (
    assign_class_values,
    normalize_class_name,
    read_lines,
    read_text,
    report_malformed_file,
    set_classes,
)
from porelab.imaging.datasets.layouts.naming import (
    SPLITS_BY_DIRECTORY_NAME,
    find_split,
    is_in_image_directory,
    remove_role_directories,
)
from porelab.imaging.datasets.layouts.pairs import ImageMaskPair, format_stem, select_image_files
from porelab.imaging.labels.vector_annotations import ClosedPolygon, VectorAnnotation

FORMAT_NAME = "YOLO polygons"
CLASS_LIST_NAMES = ("classes.txt", "obj.names")
ROW_PATTERN = re.compile(r"\s*\d+(\.0*)?([ \t]+-?[01](\.\d*)?(e-?\d+)?|[ \t]+\d(\.\d*)?e-\d+){4}")
MAX_NORMALIZED_COORDINATE = 1.5
"""A vertex may lie a little outside its image. A larger coordinate is in pixels."""

Row = tuple[int, ClosedPolygon]


def has_label_rows(path: Path) -> bool:
    """Return whether `path` is a text file that starts with a class id and normalized coordinates."""
    return path.suffix.lower() == ".txt" and bool(ROW_PATTERN.match(read_text(path)))


def find_pairs(root: Path, paths: Sequence[Path]) -> list[ImageMaskPair]:
    """Return the pairs among the files `paths` under `root`; none if no image has a YOLO label file.

    An image with an empty or no label file is clean, unless its whole split has none. Raise `InputError` for a
    bounding box, a malformed row, an unknown class id or a missing image.
    """
    image_paths = select_image_files(paths)
    label_paths = _match_label_files(root, image_paths, paths)
    if not label_paths:
        return []
    config_path, config = _read_config(paths)
    if "kpt_shape" in config:
        raise InputError(f"{config_path} describes keypoints, which mark no pixels. Export polygons instead.")
    rows_by_path = {path: _read_rows(path) for path in label_paths.values()}
    used_ids = sorted({class_id for rows in rows_by_path.values() for class_id, _ in rows})
    names = _read_class_names(config_path, config, paths) or {class_id: f"class {class_id}" for class_id in used_ids}
    values = assign_class_values(names.values())
    listed_splits = resolve_listed_splits(_list_split_images(root, config_path, config, image_paths))
    splits = {path: listed_splits.get(path) or find_split(path.parent.relative_to(root).parts) for path in image_paths}
    labeled_splits = {splits[path] for path in label_paths}
    labeled_directories = {path.parent for path in label_paths}
    annotations = {}
    for image_path in image_paths:
        if label_path := label_paths.get(image_path):
            rows = rows_by_path[label_path]
            if unknown_ids := {class_id for class_id, _ in rows} - names.keys():
                raise InputError(f"{label_path} has the class id {min(unknown_ids)}, but the classes are {names}.")
            regions = tuple((values[names[class_id]], polygon) for class_id, polygon in rows)
            annotations[image_path] = VectorAnnotation(label_path, regions)
        elif splits[image_path] in labeled_splits and (
            image_path.parent in labeled_directories or is_in_image_directory(format_stem(image_path, root))
        ):
            annotations[image_path] = VectorAnnotation(image_path)
    return set_classes(build_pairs(root, annotations, listed_splits), {value: name for name, value in values.items()})


def _match_label_files(root: Path, image_paths: Sequence[Path], paths: Sequence[Path]) -> dict[Path, Path]:
    """Return the label file of each image that has one; nothing if none of those files has a YOLO row."""
    text_paths = defaultdict(list)
    for path in paths:
        if path.suffix.lower() == ".txt":
            text_paths[remove_role_directories(format_stem(path, root))].append(path)
    if not text_paths:
        return {}
    keys = {path: remove_role_directories(format_stem(path, root)) for path in image_paths}
    # A microscope may save x.txt beside x.tif, so a file in labels/ has priority.
    label_paths = {
        image_path: min(text_paths[key], key=lambda path: path.parent == image_path.parent)
        for image_path, key in keys.items()
        if key in text_paths
    }
    if not any(map(has_label_rows, label_paths.values())):
        return {}
    unmatched_keys = sorted(text_paths.keys() - keys.values())
    if unmatched_paths := [str(path) for key in unmatched_keys for path in text_paths[key] if has_label_rows(path)]:
        raise InputError(f"There is no image for {join_truncated(unmatched_paths)}. Add it, or remove the label file.")
    return label_paths


def _read_rows(path: Path) -> list[Row]:
    """Return the class id and polygon of each row, from large to small, which is the drawing order of Ultralytics."""
    rows = []
    for line in read_lines(path):
        with report_malformed_file(path, "YOLO text"):
            class_id, *coordinates = map(float, line.split())
            if len(coordinates) == 4:
                raise InputError(
                    f"{path} has a bounding box, not a polygon, so the defect's pixels are unknown. Draw polygons, "
                    "and export them for instance segmentation."
                )
            if len(coordinates) < 6 or len(coordinates) % 2 or not class_id.is_integer():
                raise ValueError(f"expected a class id and at least three x y pairs, but found {line[:60]!r}")
            if not all(abs(coordinate) <= MAX_NORMALIZED_COORDINATE for coordinate in coordinates):
                raise ValueError("the coordinates must be fractions of the image size")
        rows.append((int(class_id), ClosedPolygon(coordinates, is_normalized=True)))
    return sorted(rows, key=lambda row: -cv2.contourArea(np.array(row[1].coordinates, np.float32).reshape(-1, 2)))


def _read_config(paths: Sequence[Path]) -> tuple[Path | None, dict[str, Any]]:
    """Return the path and content of the YAML file with the key `names`. data.yaml has priority."""
    import yaml

    yaml_paths = [path for path in paths if path.suffix.lower() in (".yaml", ".yml")]
    for path in sorted(yaml_paths, key=lambda path: (len(path.parts), path.stem != "data")):
        text = read_text(path)
        if re.search(r"\bnames\W?\s*:", text):
            try:
                config = yaml.safe_load(text)
            except yaml.YAMLError as error:
                raise InputError(f"{path} is not valid YAML: {error}") from None
            if isinstance(config, dict) and "names" in config:
                return path, config
    return None, {}


def _read_class_names(config_path: Path | None, config: Mapping[str, Any], paths: Sequence[Path]) -> dict[int, str]:
    if config_path:
        names = config["names"]
        with report_malformed_file(config_path, "YOLO configuration"):
            entries = enumerate(names) if isinstance(names, list) else names.items()
            return dict(sorted((int(class_id), normalize_class_name(name)) for class_id, name in entries))
    paths_by_list = {tuple(read_lines(path)): path for path in paths if path.name.lower() in CLASS_LIST_NAMES}
    if len(paths_by_list) > 1:
        first_path, second_path, *_ = paths_by_list.values()
        raise InputError(f"{first_path} and {second_path} list different classes. Export all splits together.")
    return dict(enumerate(map(normalize_class_name, next(iter(paths_by_list), ()))))


def _list_split_images(
    root: Path, config_path: Path | None, config: Mapping[str, Any], image_paths: Sequence[Path]
) -> dict[str, list[Path]]:
    """Return the images of each split of `config`, whose entries are directories or text files that list images."""
    if not config_path:
        return {}
    locator = ImageLocator(root, image_paths)
    paths_by_split: dict[str, list[Path]] = defaultdict(list)
    for key, entries in config.items():
        if split := SPLITS_BY_DIRECTORY_NAME.get(str(key).lower()):
            for entry in _resolve_entries(config_path.parent, entries):
                if entry.is_dir():
                    paths_by_split[split] += [path for path in image_paths if path.is_relative_to(entry)]
                else:
                    paths_by_split[split] += filter(None, (locator.find_image(row, entry) for row in read_lines(entry)))
    return paths_by_split


def _resolve_entries(directory: Path, entries: object) -> Iterator[Path]:
    """Yield the longest tail of each entry that exists in `directory`. Roboflow writes ../train/images."""
    for entry in filter(None, entries if isinstance(entries, list) else [entries]):
        parts = [part for part in re.split(r"[/\\]", str(entry)) if part not in ("", ".", os.pardir)]
        candidates = (directory.joinpath(*parts[index:]) for index in range(len(parts)))
        # An entry that names a split must not shrink to a directory that holds all splits.
        split = find_split(reversed(parts))
        for candidate in candidates:
            if candidate.exists() and (not split or find_split(candidate.relative_to(directory).parts)):
                yield candidate
                break

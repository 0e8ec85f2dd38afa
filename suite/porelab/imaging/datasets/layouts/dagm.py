"""The DAGM 2007 layouts: the competition's (ClassN/Train), and the older one (ClassN beside ClassN_def)."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from porelab.core.errors import InputError, join_truncated
from porelab.imaging.datasets.layouts.pairs import ImageMaskPair, find_image_files, list_subdirectories
from porelab.imaging.labels.vector_annotations import Ellipse

CLASS_DIRECTORY_PATTERN = re.compile(r"class(\d+)(_def)?", re.IGNORECASE)


def find_class_directories(root: Path) -> dict[Path, int]:
    """Return the class number of each class directory in `root`; nothing if `root` is not DAGM.

    If `root` is itself ClassN or ClassN_def, the result has both of those directories.
    """
    candidates = list(list_subdirectories(root).values())
    if root_match := CLASS_DIRECTORY_PATTERN.fullmatch(root.name):
        sibling_names = {f"class{root_match[1]}", f"class{root_match[1]}_def"}
        candidates = [path for name, path in list_subdirectories(root.parent).items() if name in sibling_names]
    class_numbers = {
        directory: int(name_match[1])
        for directory in candidates
        if (name_match := CLASS_DIRECTORY_PATTERN.fullmatch(directory.name))
    }
    # A user's directory may be named class1 too, but only DAGM's have these label files.
    has_label_file = any(
        _find_label_file(directory)
        for class_directory in class_numbers
        for directory in (class_directory, *_find_label_directories(class_directory).values())
    )
    return class_numbers if has_label_file else {}


def find_pairs(class_directories: Mapping[Path, int], classes: Collection[int] | None) -> Iterator[ImageMaskPair]:
    """Yield the pairs of the numbered `classes`, or of all `class_directories` if none are given.

    Raise `InputError` for a missing class, mask or label row, or a malformed row.
    """
    available_classes = set(class_directories.values())
    if missing_classes := sorted(set(classes or ()) - available_classes):
        root = next(iter(class_directories)).parent
        raise InputError(f"{root} has no Class{missing_classes[0]}; it has classes {sorted(available_classes)}.")
    for directory, class_number in class_directories.items():
        if classes and class_number not in classes:
            continue
        prefix = f"Class{class_number}"
        if label_directories := _find_label_directories(directory):
            for split, label_directory in label_directories.items():
                yield from _find_competition_pairs(label_directory, split, prefix)
        elif directory.name.lower().endswith("_def"):
            yield from _find_ellipse_pairs(directory, f"{prefix}_def")
        else:
            yield from (_build_pair(prefix, path, (), None) for path in find_image_files(directory))


def _find_label_directories(class_directory: Path) -> dict[str, Path]:
    return {
        split: list_subdirectories(path).get("label", path / "Label")
        for split, path in list_subdirectories(class_directory).items()
        if split in ("train", "test")
    }


def _find_label_file(directory: Path) -> Path | None:
    return next(directory.glob("[Ll]abels.txt"), None)


def _read_label_rows(directory: Path) -> Iterator[tuple[str, list[str]]]:
    """Yield each row's error context and fields. One-field lines are skipped: files begin with `1` or end with `tr`."""
    path = _find_label_file(directory)
    if not path:
        raise InputError(
            f"{directory / 'Labels.txt'} is missing. Without it, an image whose mask is missing would count as clean."
        )
    for line_number, line in enumerate(path.read_text(encoding="utf-8-sig", errors="replace").splitlines(), start=1):
        fields = line.split()
        if len(fields) > 1:
            yield f"{path}, line {line_number}", fields


def _find_competition_pairs(label_directory: Path, split: str, prefix: str) -> Iterator[ImageMaskPair]:
    mask_names_by_image = {}
    for error_context, fields in _read_label_rows(label_directory):
        if len(fields) != 5 or fields[1] not in ("0", "1"):
            raise InputError(
                f"{error_context}: expected an id, 0 or 1, the image, 0 and the mask, but found {' '.join(fields)!r}."
            )
        _, defect_flag, image_name, _, mask_field = fields
        mask_names_by_image[image_name.lower()] = mask_field if defect_flag == "1" else None
    mask_paths = {path.name.lower(): path for path in find_image_files(label_directory)}
    for image_path in find_image_files(label_directory.parent):
        if image_path.parent == label_directory:
            continue
        if image_path.name.lower() not in mask_names_by_image:
            raise InputError(
                f"{image_path} has no row in {_find_label_file(label_directory)}. Download the class again."
            )
        mask_name = mask_names_by_image[image_path.name.lower()]
        if mask_name and mask_name.lower() not in mask_paths:
            raise InputError(
                f"There is no mask for {image_path}: {label_directory / mask_name} is missing. "
                "Download the class again."
            )
        yield _build_pair(f"{prefix}/{split}", image_path, mask_paths[mask_name.lower()] if mask_name else (), split)


def _find_ellipse_pairs(directory: Path, prefix: str) -> Iterator[ImageMaskPair]:
    ellipses_by_id: dict[int, list[Ellipse]] = defaultdict(list)
    for error_context, fields in _read_label_rows(directory):
        try:
            image_id, semi_axis_a, semi_axis_b, angle, center_x, center_y = map(float, fields)
            is_valid = semi_axis_a > 0 and semi_axis_b > 0
        except ValueError:
            is_valid = False
        if not is_valid:
            raise InputError(
                f"{error_context}: expected an id, two semi-axes, an angle and a center, "
                f"but found {' '.join(fields)!r}."
            )
        ellipses_by_id[int(image_id)].append((semi_axis_a, semi_axis_b, angle, center_x, center_y))
    image_paths = list(find_image_files(directory))
    unlabeled_paths = [
        str(path) for path in image_paths if not path.stem.isdigit() or int(path.stem) not in ellipses_by_id
    ]
    if unlabeled_paths:
        raise InputError(f"{_find_label_file(directory)} has no ellipse for {join_truncated(unlabeled_paths)}.")
    return (_build_pair(prefix, path, tuple(ellipses_by_id[int(path.stem)]), None) for path in image_paths)


def _build_pair(
    prefix: str, image_path: Path, mask_source: Path | tuple[Ellipse, ...], split: str | None
) -> ImageMaskPair:
    name = f"{prefix}/{image_path.name}"
    return ImageMaskPair(name, image_path, mask_source, split, group=name)

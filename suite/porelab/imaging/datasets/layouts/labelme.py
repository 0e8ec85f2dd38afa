"""Labelme's JSON files, one for each image, beside the images or in a directory of their own."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from porelab.core.errors import InputError
from porelab.imaging.datasets.layouts.matching import ImageLocator, build_pairs
from porelab.imaging.datasets.layouts.metadata import (
    assign_class_values,
    normalize_class_name,
    report_malformed_file,
    set_classes,
)
from porelab.imaging.datasets.layouts.pairs import ImageMaskPair
from porelab.imaging.labels.vector_annotations import LabelmeBitmap, LabelmeShape, Shape, VectorAnnotation

FORMAT_NAME = "Labelme JSON"
# X-AnyLabeling writes the same format, with `rotation` for an oriented rectangle, and rectangles of four points.
MIN_POINT_COUNTS = {
    "polygon": 3,
    "oriented_rectangle": 4,
    "rotation": 4,
    "rectangle": 2,
    "circle": 2,
    "line": 2,
    "linestrip": 2,
    "point": 1,
    "mask": 2,
}


def matches_document(document: Mapping[str, Any]) -> bool:
    """Return whether the JSON object `document` is a Labelme annotation."""
    return "shapes" in document


def find_pairs(root: Path, documents: Mapping[Path, Mapping[str, Any]], locator: ImageLocator) -> list[ImageMaskPair]:
    """Return a pair for each of `documents`, with the classes in alphabetical order.

    An image without a file has no pair, because it may be unannotated and not clean. Raise `InputError` for a
    malformed file, a missing image, or two files for one image.
    """
    shapes_by_path = {}
    for path, document in documents.items():
        with report_malformed_file(path, FORMAT_NAME):
            shapes_by_path[path] = [
                (normalize_class_name(shape["label"]), _parse_shape(shape)) for shape in document["shapes"]
            ]
    values = assign_class_values(sorted({name for shapes in shapes_by_path.values() for name, _ in shapes}))
    annotations: dict[Path, VectorAnnotation] = {}
    for path, document in documents.items():
        image_path = _find_image(path, str(document.get("imagePath") or ""), locator)
        if image_path in annotations:
            raise InputError(f"Both {annotations[image_path]} and {path} annotate {image_path}. Keep one.")
        height, width = document.get("imageHeight"), document.get("imageWidth")
        regions = tuple((values[name], shape) for name, shape in shapes_by_path[path])
        annotations[image_path] = VectorAnnotation(path, regions, (height, width) if height and width else None)
    return set_classes(build_pairs(root, annotations), {value: name for name, value in values.items()})


def _find_image(path: Path, reference: str, locator: ImageLocator) -> Path:
    """The stem of `path` has priority, because renaming or copying both files leaves `reference` stale."""
    directory, _, name = reference.replace("\\", "/").rpartition("/")
    same_stem_reference = Path(directory, path.stem + (Path(name).suffix or path.suffix))
    image_path = locator.find_image(str(same_stem_reference), path) or locator.find_image(reference, path)
    if not image_path:
        raise InputError(
            f"There is no image for {path}, whose imagePath is {reference!r}. Add the image file, or remove the "
            "annotation."
        )
    return image_path


def _parse_shape(shape: Mapping[str, Any]) -> Shape:
    shape_type = shape.get("shape_type") or "polygon"
    points = tuple((float(x), float(y)) for x, y in shape["points"])
    if shape_type not in MIN_POINT_COUNTS:
        raise ValueError(f"the shape_type {shape_type!r} is none of {', '.join(MIN_POINT_COUNTS)}")
    if len(points) < MIN_POINT_COUNTS[shape_type]:
        raise ValueError(f"a {shape_type} has {len(points)} points, but needs {MIN_POINT_COUNTS[shape_type]}")
    if shape_type == "mask":
        left, top = points[0]
        return LabelmeBitmap(round(top), round(left), shape["mask"])
    return LabelmeShape(shape_type, points)

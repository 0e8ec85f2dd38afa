"""COCO JSON as CVAT, Label Studio and Roboflow export it: one file, or one for each split."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from porelab.core.errors import InputError
from porelab.imaging.datasets.layouts.matching import ImageLocator, build_pairs
from porelab.imaging.datasets.layouts.metadata import (
    assign_class_values,
    normalize_class_name,
    report_malformed_file,
    set_classes,
)
from porelab.imaging.datasets.layouts.naming import find_split
from porelab.imaging.datasets.layouts.pairs import ImageMaskPair
from porelab.imaging.labels.vector_annotations import ClosedPolygon, CocoSegmentation, Shape, VectorAnnotation

FORMAT_NAME = "COCO JSON"

Document = Mapping[str, Any]


def matches_document(document: Document) -> bool:
    """Return whether the JSON object `document` holds COCO annotations."""
    return {"images", "annotations", "categories"} <= document.keys()


def find_pairs(root: Path, documents: Mapping[Path, Document], locator: ImageLocator) -> list[ImageMaskPair]:
    """Return a pair for each image that `documents` list. One without annotations is clean.

    Classes are identified by name, because their ids may differ between files. Raise `InputError` for a malformed
    file, a box without a segmentation, a missing image, or an image that is listed twice.
    """
    # The files for keypoints and for panoptic segmentation list the same images again.
    documents = {path: documents[path] for path in documents if path.name.startswith("instances")} or documents
    names_by_path = {}
    for path, document in documents.items():
        with report_malformed_file(path, FORMAT_NAME):
            names_by_path[path] = _parse_categories(document)
    categories = sorted(category for names in names_by_path.values() for category in names.items())
    values = assign_class_values(name for _, name in categories)
    annotations: dict[Path, VectorAnnotation] = {}
    splits = {}
    for path, document in documents.items():
        hints = re.split(r"[ ._-]", path.stem)
        split = find_split([*path.parent.relative_to(root).parts, *hints])
        values_by_id = {category_id: values[name] for category_id, name in names_by_path[path].items()}
        with report_malformed_file(path, FORMAT_NAME):
            parsed_images = list(_parse_images(path, document, values_by_id))
        for file_name, annotation in parsed_images:
            image_path = locator.find_image(file_name, path, hints)
            if not image_path:
                raise InputError(f"{path} lists {file_name}, which is not in {root}. Export the images too.")
            if image_path in annotations:
                raise InputError(f"Both {annotations[image_path]} and {path} list {image_path}. Keep one entry.")
            annotations[image_path] = annotation
            if split:
                splits[image_path] = split
    return set_classes(build_pairs(root, annotations, splits), {value: name for name, value in values.items()})


def _parse_categories(document: Document) -> dict[int, str]:
    """Return the class name of each category id, without the unused parent category that Roboflow adds."""
    used_ids = {int(annotation["category_id"]) for annotation in document["annotations"]}
    categories = document["categories"]
    parent_names = {entry.get("supercategory") for entry in categories if entry.get("supercategory") != entry["name"]}
    return {
        int(entry["id"]): normalize_class_name(entry["name"])
        for entry in categories
        if int(entry["id"]) in used_ids or entry["name"] not in parent_names
    }


def _parse_images(
    path: Path, document: Document, values_by_id: Mapping[int, int]
) -> Iterator[tuple[str, VectorAnnotation]]:
    """Yield the file name and the annotation of each image. A crowd region belongs to its class like any other."""
    is_traced = _has_traced_polygons(document)
    regions_by_image: dict[str, list[tuple[int, Shape]]] = defaultdict(list)
    # COCO has no drawing order, so a small region is drawn over a large one.
    for annotation in sorted(document["annotations"], key=lambda entry: -(entry.get("area") or 0)):
        segmentation = annotation.get("segmentation")
        if not segmentation:
            raise InputError(
                f"{path}: annotation {annotation.get('id')} is a bounding box without a segmentation, so its pixels "
                "are unknown. Draw polygons or masks, and export them as COCO segmentation."
            )
        if int(annotation["category_id"]) not in values_by_id:
            raise ValueError(f"the category_id {annotation['category_id']} is not in categories")
        shapes: list[Shape] = (
            [CocoSegmentation(rle=segmentation)]
            if isinstance(segmentation, dict)
            else [ClosedPolygon(polygon) if is_traced else CocoSegmentation(polygon) for polygon in segmentation]
        )
        value = values_by_id[int(annotation["category_id"])]
        regions_by_image[str(annotation["image_id"])] += [(value, shape) for shape in shapes]
    image_ids = {str(image["id"]) for image in document["images"]}
    if len(image_ids) < len(document["images"]):
        raise ValueError("two images have the same id")
    if unknown_ids := regions_by_image.keys() - image_ids:
        raise ValueError(f"the image_id {min(unknown_ids)} is not in images")
    info = document.get("info")
    is_label_studio = isinstance(info, dict) and info.get("contributor") == "Label Studio"
    for image in document["images"]:
        image_shape = (int(image["height"]), int(image["width"])) if image.get("height") else None
        regions = tuple(regions_by_image[str(image["id"])])
        yield str(image["file_name"]), VectorAnnotation(path, regions, image_shape, is_label_studio)


def _has_traced_polygons(document: Document) -> bool:
    """Return whether the polygons are contours through the centers of a mask's border pixels, as OpenCV traces them.

    Such a contour has integer vertices, and only horizontal, vertical and diagonal edges. COCO's rule, which puts
    vertices on pixel corners, would erode it by half a pixel.
    """
    has_unit_diagonal = False
    for annotation in document["annotations"]:
        segmentation = annotation.get("segmentation")
        for polygon in segmentation if isinstance(segmentation, list) else ():
            points = np.reshape(polygon, (-1, 2))
            edges = np.abs(points - np.roll(points, 1, axis=0))
            width, height = edges.T
            if (points % 1).any() or (width * height * (width - height)).any():
                return False
            has_unit_diagonal |= bool((width * height == 1).any())
    return has_unit_diagonal

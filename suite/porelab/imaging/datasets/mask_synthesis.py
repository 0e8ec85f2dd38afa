"""Synthetic masks, composed from the defects of the training masks."""

from collections.abc import Iterator

import cv2
import numpy as np

from porelab.imaging.datasets.array_cache import PackedSplit
from porelab.imaging.types import Mask

MAX_SOURCE_IMAGES = 500
JITTER_FRACTION = 0.03


def generate_synthetic_masks(
    pack: PackedSplit, image_count: int, size_px: int, rng: np.random.Generator
) -> Iterator[Mask]:
    """Yield square masks of `size_px` indefinitely, from the first `image_count` images of `pack`.

    A training mask supplies the defect positions, so that pores stay where coupons can be. Each of its defects is
    replaced by another training defect, randomly rotated, mirrored and shifted.
    """
    defects = [
        defect
        for index in range(min(image_count, MAX_SOURCE_IMAGES))
        for defect in _extract_defects(pack.get_normalized_pair(index)[1])
    ]
    while True:
        template = pack.get_planes(int(rng.integers(image_count)))[1]
        top, left = rng.integers(np.array(template.shape) - size_px + 1)
        template = _randomize_orientation(template[top : top + size_px, left : left + size_px] == 1, rng)
        mask = np.zeros((size_px, size_px), bool)
        centroids = cv2.connectedComponentsWithStats(template.astype(np.uint8))[3][1:]
        for centroid in centroids if defects else []:
            defect = _randomize_orientation(defects[rng.integers(len(defects))], rng)[:size_px, :size_px]
            defect_size = np.array(defect.shape)
            jitter = rng.normal(0, JITTER_FRACTION * size_px, 2)
            corner = centroid[::-1] + jitter - defect_size / 2
            top, left = np.rint(corner).astype(int).clip(0, size_px - defect_size)
            mask[top : top + defect_size[0], left : left + defect_size[1]] |= defect
        yield mask


def _extract_defects(mask: Mask) -> Iterator[Mask]:
    _, labels, boxes, _ = cv2.connectedComponentsWithStats(mask.astype(np.uint8))
    for label, (left, top, width, height, _) in enumerate(boxes[1:], start=1):
        yield labels[top : top + height, left : left + width] == label


def _randomize_orientation(mask: Mask, rng: np.random.Generator) -> Mask:
    if rng.random() < 0.5:
        mask = mask[::-1]
    return np.rot90(mask, int(rng.integers(4)))

"""The classical pipeline of the U-SAMNet paper's section 3.1.2: coupon detection, then thresholding inside them."""

from dataclasses import dataclass

import cv2
import numpy as np

from porelab.core.specs.annotation import AnnotatorSettings
from porelab.imaging.annotation.coupon_detection import Circle, find_coupons
from porelab.imaging.types import Mask, Pixels

REFERENCE_PIXEL_UM = 25.0
REFERENCE_SIZE_PX = 795
COUPON_COLOR = (86, 180, 233)
PORE_COLOR = (255, 230, 0)


@dataclass(frozen=True)
class Annotation:
    """The pipeline's result for one image. `stages` has the intermediate images by name."""

    mask: Mask
    pore_count: int
    coupons: list[Circle]
    """Column, row and radius, in the image's pixels."""
    stages: dict[str, Pixels]


def annotate_image(image: Pixels, settings: AnnotatorSettings) -> Annotation:
    """Return the coupons and pore mask of `image`, which has 8-bit gray levels.

    Without `settings.pixel_size_um`, the image is assumed to span the paper's 20 mm, or to be a crop if it is smaller
    than `REFERENCE_SIZE_PX`.
    """
    scale = (
        REFERENCE_PIXEL_UM / settings.pixel_size_um
        if settings.pixel_size_um
        else max(1, max(image.shape) / REFERENCE_SIZE_PX)
    )
    stages = _enhance_image(image, settings, scale)
    search_mask = np.full(image.shape, settings.coupons_from == "whole-image", np.uint8)
    coupons = []
    if settings.coupons_from != "whole-image":
        coupons = find_coupons(image, stages.get(settings.coupons_from), settings, scale)
    for x, y, radius in coupons:
        # The radius is reduced, because the darker powder at the rim would count as a pore.
        cv2.circle(search_mask, (round(x), round(y)), round(radius - 2 * scale), 1, cv2.FILLED)

    thresholded = cv2.adaptiveThreshold(
        stages["smoothed"],
        1,
        cv2.ADAPTIVE_THRESH_GAUSSIAN_C,
        cv2.THRESH_BINARY_INV,
        max(3, _scale_kernel_size(settings.block_size, scale)),
        settings.threshold_offset,
    )
    thresholded = cv2.bitwise_and(thresholded, search_mask)
    stages["thresholded"] = 255 * thresholded
    kernel = np.ones((_scale_kernel_size(settings.morphology_size, scale),) * 2, np.uint8)
    cleaned = cv2.erode(thresholded, kernel, iterations=settings.erosions)
    cleaned = cv2.dilate(cleaned, kernel, iterations=settings.dilations)
    cleaned = cv2.morphologyEx(cleaned, cv2.MORPH_CLOSE, kernel)
    contours = cv2.findContours(cleaned, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
    pore_contours = [
        contour for contour in contours if settings.min_area <= cv2.contourArea(contour) / scale**2 <= settings.max_area
    ]
    mask = cv2.drawContours(np.zeros_like(image), pore_contours, -1, 1, cv2.FILLED)
    return Annotation(mask > 0, len(pore_contours), coupons, stages)


def draw_annotation_overlay(image: Pixels, annotation: Annotation) -> Pixels:
    """Return `image` in RGB, with the coupons of `annotation` outlined in blue and its pores in yellow."""
    overlay = cv2.cvtColor(image, cv2.COLOR_GRAY2RGB)
    thickness = max(1, round(max(image.shape) / 1000))
    for x, y, radius in annotation.coupons:
        cv2.circle(overlay, (round(x), round(y)), round(radius), COUPON_COLOR, thickness)
    contours = cv2.findContours(annotation.mask.astype(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
    return cv2.drawContours(overlay, contours, -1, PORE_COLOR, thickness)


def _scale_kernel_size(size: int, scale: float) -> int:
    """Multiply the kernel's radius by `scale`, so that its size stays odd."""
    return 2 * round(size // 2 * scale) + 1


def _enhance_image(image: Pixels, settings: AnnotatorSettings, scale: float) -> dict[str, Pixels]:
    blurred = cv2.GaussianBlur(image, (_scale_kernel_size(settings.blur_size, scale),) * 2, 0)
    radius = max(1, round(scale))
    sharpen_kernel = np.zeros((2 * radius + 1,) * 2, np.float32)
    sharpen_kernel[radius, [0, -1]] = sharpen_kernel[[0, -1], radius] = -(settings.sharpen_centre - 1) / 4
    sharpen_kernel[radius, radius] = settings.sharpen_centre
    sharpened = cv2.filter2D(blurred, -1, sharpen_kernel)
    equalized = cv2.createCLAHE(settings.clahe_clip, (settings.clahe_tiles,) * 2).apply(sharpened)
    smoothed = cv2.medianBlur(equalized, min(255, _scale_kernel_size(settings.median_size, scale)))
    gradient = cv2.magnitude(
        cv2.Sobel(smoothed, cv2.CV_32F, 1, 0, ksize=settings.sobel_size),
        cv2.Sobel(smoothed, cv2.CV_32F, 0, 1, ksize=settings.sobel_size),
    )
    square_kernel = np.ones((3, 3), np.uint8)
    edges: Pixels = (scale * gradient > settings.sobel_threshold).astype(np.uint8) * 255
    edges = cv2.morphologyEx(edges, cv2.MORPH_CLOSE, square_kernel)
    return {
        "sharpened": sharpened,
        "contrast": equalized,
        "smoothed": smoothed,
        "edges": cv2.dilate(edges, square_kernel),
    }

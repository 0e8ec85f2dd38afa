"""Pixel-level verification that two images show the same scene."""

from typing import NamedTuple

import cv2
import numpy as np

from porelab.imaging.datasets.leakage.candidates import Candidate
from porelab.imaging.datasets.leakage.features import filter_band, find_maxima
from porelab.imaging.types import Mask, Pixels

MIN_OVERLAP_PIXEL_COUNT = 900
MIN_TRACKED_POINT_COUNT = 6
MIN_TEXTURE_SCORE = 0.15
MIN_STATIONARY_TEXTURE_SCORE = 0.3
MIN_STRUCTURE_SCORE = 0.3
MIN_STRUCTURE_COUNT = 6
MAX_SHIFT_PX = 64
PEAK_RADIUS_PX = 5


class Comparison(NamedTuple):
    """The evidence that two aligned images show one scene."""

    has_same_texture: bool
    has_same_structures: bool
    """Whether all structures that exceed the noise agree. It is evaluated only if the textures differ."""
    is_concentric: bool
    """Whether the centers of the images coincide."""


NO_MATCH = Comparison(has_same_texture=False, has_same_structures=False, is_concentric=False)


def compare_images(first: Pixels, second: Pixels, candidate: Candidate) -> Comparison:
    """Align the working images `first` and `second`, starting from the pose of `candidate`, and compare them."""
    factor, offset, sign = candidate.factor, candidate.offset, -1 if candidate.is_mirrored else 1
    matrix = np.array(
        [[factor.real, -sign * factor.imag, offset.real], [factor.imag, sign * factor.real, offset.imag], [0, 0, 1]]
    )
    scale, has_stationary_features = abs(factor), _is_identity(matrix)
    if not 1 / 8 < scale < 8:
        return NO_MATCH
    # The comparison takes place at the coarser of the two resolutions.
    if scale < 1:
        first, second, matrix, scale = second, first, np.linalg.inv(matrix), 1 / scale
    first_mask, second_mask = _find_content(first), _find_content(second)
    if scale > 1.2:
        second = cv2.GaussianBlur(second, (0, 0), 0.45 * np.sqrt(scale**2 - 1))
    for pyramid_depth in (2, 0):
        correction = _estimate_correction(*_crop_overlap(first, first_mask, second, second_mask, matrix), pyramid_depth)
        if correction is None:
            return NO_MATCH
        matrix = matrix @ correction
    reference, warped, mask, _ = _crop_overlap(first, first_mask, second, second_mask, matrix)
    if np.count_nonzero(mask) < MIN_OVERLAP_PIXEL_COUNT:
        return NO_MATCH
    is_stationary = has_stationary_features or _is_identity(matrix)
    has_same_texture = _has_same_texture(reference, warped, mask, is_stationary)
    has_same_structures = not has_same_texture and _has_same_structures(reference, warped, mask)
    mapped_center = matrix[:2] @ [first.shape[1] / 2, first.shape[0] / 2, 1]
    center_error = np.hypot(mapped_center[0] - second.shape[1] / 2, mapped_center[1] - second.shape[0] / 2)
    return Comparison(has_same_texture, has_same_structures, bool(center_error < 0.02 * min(second.shape)))


def _is_identity(matrix: Pixels) -> bool:
    return bool(np.abs(matrix[:2, :2] - np.eye(2)).max() < 0.03 and np.abs(matrix[:2, 2]).max() < 3)


def _has_same_texture(first: Pixels, second: Pixels, mask: Mask, is_stationary: bool) -> bool:
    """Return whether the fine detail of two aligned images correlates in the lower-contrast half of `mask`.

    Scale bars and the outlines of coupons are in the other half. If `is_stationary`, the images were aligned from the
    start, and a fixed camera may explain a weak or local correlation: by its sensor's pattern, or by a machine part.
    """
    details = [filter_band(image, 0.8, 2.0) for image in (first, second)]
    first_contrast, second_contrast = (cv2.blur(np.abs(detail), (7, 7)) for detail in details)
    is_textured = mask & (np.minimum(first_contrast, second_contrast) > 0.03)
    if np.count_nonzero(is_textured) < max(MIN_OVERLAP_PIXEL_COUNT, 0.6 * np.count_nonzero(mask)):
        return False
    contrast = first_contrast * second_contrast
    is_low_contrast = is_textured & (contrast <= _compute_median(contrast[is_textured]))
    first_detail, second_detail = details[0] / (first_contrast + 0.01), details[1] / (second_contrast + 0.01)
    score = _score_peak(first_detail, second_detail, is_low_contrast, is_textured)
    if not is_stationary:
        return score >= MIN_TEXTURE_SCORE
    local_products = cv2.blur(first_detail * second_detail, (21, 21))[is_textured]
    is_correlated = local_products > 0.3 * local_products.mean()
    return score >= MIN_STATIONARY_TEXTURE_SCORE and bool(is_correlated.mean() > 0.8)


def _has_same_structures(first: Pixels, second: Pixels, mask: Mask) -> bool:
    """Return whether the images have several structures in `mask`, and neither has one that the other lacks.

    This recognizes pores in featureless metal, where the fine detail is noise that differs between exposures.
    """
    mask = cv2.erode(mask.view(np.uint8), np.ones((7, 7), np.uint8), borderValue=0).view(bool)
    if np.count_nonzero(mask) < MIN_OVERLAP_PIXEL_COUNT:
        return False
    first, second = (filter_band(image, 1.3, 3.0) * mask for image in (first, second))
    first, second = first / (cv2.norm(first) or 1), second / (cv2.norm(second) or 1)
    if _score_peak(first, second, mask, mask) < MIN_STRUCTURE_SCORE:
        return False
    residual = np.abs(first - second)
    noise_sigma = 1.48 * _compute_median(residual[mask])
    amplitude = cv2.dilate(np.minimum(np.abs(first), np.abs(second)), np.ones((7, 7), np.uint8))
    peak_amplitude = float(amplitude.max())
    if np.any(residual > 5 * noise_sigma + 0.4 * amplitude + 0.02 * peak_amplitude):
        return False
    is_structure = amplitude > max(5 * noise_sigma, 0.3 * peak_amplitude)
    label_count, _ = cv2.connectedComponents(is_structure.view(np.uint8))
    return label_count - 1 >= MIN_STRUCTURE_COUNT


def _score_peak(first: Pixels, second: Pixels, first_mask: Mask, second_mask: Mask) -> float:
    """Return the correlation of the images in `first_mask`, less its highest value with `second` shifted.

    A periodic texture or a straight edge also correlates after a shift, and therefore scores about zero.
    """
    first, second = first * first_mask, second * second_mask
    norm = cv2.norm(first) * cv2.norm(second * first_mask)
    height, width = (cv2.getOptimalDFTSize(length) for length in first.shape)
    padding = (0, height - first.shape[0]), (0, width - first.shape[1])
    first_spectrum, second_spectrum = (cv2.dft(np.pad(image, padding)) for image in (first, second))
    product = cv2.mulSpectrums(second_spectrum, first_spectrum, 0, conjB=True)
    correlations = cv2.idft(product, flags=cv2.DFT_SCALE | cv2.DFT_REAL_OUTPUT) / (norm or 1)
    row_shifts, column_shifts = (np.minimum(np.arange(size), size - np.arange(size)) for size in (height, width))
    shifts = np.maximum(row_shifts[:, None], column_shifts)
    side_peak = correlations.max(where=(shifts >= PEAK_RADIUS_PX) & (shifts <= MAX_SHIFT_PX), initial=0)
    # The factor compensates for the pixels that a shift moves out of the mask.
    return float(correlations[0, 0] - 1.25 * side_peak)


def _compute_median(values: Pixels) -> float:
    middle_index = len(values) // 2
    return float(np.partition(values, middle_index)[middle_index])


def _find_content(image: Pixels) -> Pixels:
    """Return a uint8 mask of `image` without its border, and without the black padding that a rotation leaves."""
    is_black = cv2.copyMakeBorder((np.abs(image) < 4).view(np.uint8), 1, 1, 1, 1, cv2.BORDER_CONSTANT, value=1)
    cv2.floodFill(is_black, None, (0, 0), (2,))
    return cv2.erode((is_black != 2).view(np.uint8), np.ones((7, 7), np.uint8))[1:-1, 1:-1]


def _crop_overlap(
    first: Pixels, first_mask: Pixels, second: Pixels, second_mask: Pixels, matrix: Pixels
) -> tuple[Pixels, Pixels, Mask, tuple[int, int]]:
    """Return `first`, the warped `second` and their common mask within that mask's bounding box, and its origin."""
    size = first.shape[1], first.shape[0]
    mask = first_mask & cv2.warpAffine(second_mask, matrix[:2], size, flags=cv2.INTER_NEAREST | cv2.WARP_INVERSE_MAP)
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    warped = cv2.warpAffine(second, matrix[:2], size, flags=flags, borderMode=cv2.BORDER_REPLICATE)
    left, top, width, height = cv2.boundingRect(mask)
    window = np.s_[top : top + height, left : left + width]
    return first[window], warped[window], mask[window] > 0, (left, top)


def _estimate_correction(
    reference: Pixels, warped: Pixels, mask: Mask, origin: tuple[int, int], pyramid_depth: int
) -> Pixels | None:
    """Return the 3 x 3 affine map from `reference` to `warped` by sparse optical flow, or None if there is none."""
    if np.count_nonzero(mask) < MIN_OVERLAP_PIXEL_COUNT:
        return None
    bands = [(image - cv2.blur(image, (15, 15))) * mask for image in (reference, warped)]
    gains = [25 / (cv2.norm(band, cv2.NORM_L1) / np.count_nonzero(mask) or 1) for band in bands]
    first, second = ((band * gain + 128).clip(0, 255).astype(np.uint8) for band, gain in zip(bands, gains, strict=True))
    points = _select_points(np.abs(bands[0]), int(np.count_nonzero(mask)))
    if len(points) < MIN_TRACKED_POINT_COUNT:
        return None
    criteria = cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 10, 0.03
    tracked, status, _ = cv2.calcOpticalFlowPyrLK(
        first, second, points, points.copy(), winSize=(15, 15), maxLevel=pyramid_depth, criteria=criteria
    )
    is_tracked = status.ravel() > 0
    if np.count_nonzero(is_tracked) < MIN_TRACKED_POINT_COUNT:
        return None
    source, target = points[is_tracked] + origin, tracked[is_tracked] + origin
    # OpenCV's RANSAC has a fixed seed.
    affine, inliers = cv2.estimateAffine2D(source, target, ransacReprojThreshold=1.0, maxIters=200)
    if affine is None or np.count_nonzero(inliers) < max(MIN_TRACKED_POINT_COUNT, 0.2 * len(points)):
        return None
    return np.vstack([affine, [0, 0, 1]]) if np.abs(affine[:, :2] - np.eye(2)).max() < 0.3 else None


def _select_points(magnitude: Pixels, pixel_count: int) -> Pixels:
    """Return the x and y of up to 40 local maxima of `magnitude`, spread over its `pixel_count` valid pixels."""
    strongest = find_maxima(magnitude, max(1, int(0.06 * np.sqrt(pixel_count))), 40)
    rows, columns = np.divmod(strongest, magnitude.shape[1])
    return np.column_stack([columns, rows]).astype(np.float32)

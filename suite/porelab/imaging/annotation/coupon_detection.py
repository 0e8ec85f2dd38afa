"""Detection of the circular coupons on a build plate."""

import cv2
import numpy as np

from porelab.core.specs.annotation import AnnotatorSettings
from porelab.imaging.types import Mask, Pixels

Circle = tuple[float, float, float]
"""Column, row and radius, in pixels."""

RIM_SEARCH_RADIUS_PX = 8
FIT_ITERATION_COUNT = 4
MIN_RIM_CONTRAST = 0.04
MIN_RIM_FRACTION = 0.7
MAX_RINGS_PER_BATCH = 1000
MIN_INLIER_RAY_COUNT = 50
_RAY_ANGLES = np.linspace(0, 2 * np.pi, 72, endpoint=False)
_RAY_COSINES, _RAY_SINES = np.cos(_RAY_ANGLES), np.sin(_RAY_ANGLES)
# Maps a change of a circle's column, row and radius to the radial displacement along each ray.
_DESIGN_MATRIX = np.stack([_RAY_COSINES, _RAY_SINES, np.ones_like(_RAY_ANGLES)], axis=1)


def find_coupons(image: Pixels, stage: Pixels | None, settings: AnnotatorSettings, scale: float) -> list[Circle]:
    """Return the coupons of `image`, which has `scale` pixels per pixel of the paper's reference resolution.

    The Hough transform proposes circles in the preprocessed image `stage`, or in `image` if that is None. Each is
    then fitted to the nearest rim, because the proposals are several pixels off and some are only powder texture.
    """
    # Resized to 25 µm per pixel, where the paper's radii and vote count apply.
    resized, hough_input = (
        cv2.resize(source, None, fx=1 / scale, fy=1 / scale, interpolation=cv2.INTER_AREA)
        for source in (image, image if stage is None else stage)
    )
    smoothed = cv2.GaussianBlur(resized.astype(np.float32), (0, 0), 1.5)
    if stage is None:
        # Contrast stretching makes the edge threshold independent of the detector's gain.
        low, high = np.percentile(smoothed, [1, 99])
        stretched = (smoothed - low) * 255 / max(high - low, 1)
        hough_input = np.clip(stretched, 0, 255).astype(np.uint8)
    hough_circles = cv2.HoughCircles(
        hough_input,
        cv2.HOUGH_GRADIENT,
        settings.hough_dp,
        # Reduced, so that a false circle cannot suppress a true one. The full distance is enforced after the fit.
        settings.hough_min_distance / 8,
        param1=settings.hough_edge_threshold,
        param2=settings.hough_votes,
        minRadius=settings.min_radius,
        maxRadius=settings.max_radius,
    )
    proposals = np.empty((0, 3)) if hough_circles is None else hough_circles[0].astype(float)
    coupons = _select_coupons(smoothed, proposals, settings)
    return [((x + 0.5) * scale - 0.5, (y + 0.5) * scale - 0.5, radius * scale) for x, y, radius in coupons]


def _select_coupons(smoothed: Pixels, proposals: Pixels, settings: AnnotatorSettings) -> list[Circle]:
    """Fit `proposals` in the order of their votes, and keep those that have a rim and overlap no previous coupon."""
    radii = np.arange(settings.min_radius - 2, settings.max_radius + 3)
    batch_size = max(1, MAX_RINGS_PER_BATCH // max(len(radii), 2 * RIM_SEARCH_RADIUS_PX))
    proposals[:, 2] = settings.min_radius
    coupons: list[Circle] = []
    while len(proposals):
        batch, remaining = np.split(proposals, [batch_size])
        # The Hough radius is often inflated by the rims of neighbors, so it is estimated again.
        circles = batch * [1, 1, 0]
        radial_profiles = _sample_rings(smoothed, circles, radii).mean(2)
        circles[:, 2] = radii[np.gradient(radial_profiles, axis=1).argmin(1)]
        for _ in range(FIT_ITERATION_COUNT):
            circles = _fit_rims(smoothed, circles)
        is_valid = (settings.min_radius - 1 <= circles[:, 2]) & (circles[:, 2] <= settings.max_radius + 1)
        is_valid &= _detect_rims(smoothed, circles)
        while is_valid.any():
            coupon = circles[is_valid.argmax()]
            coupons.append(tuple(coupon.tolist()))
            is_valid &= _is_separated(batch, coupon, 0) & _is_separated(circles, coupon, settings.hough_min_distance)
            remaining = remaining[_is_separated(remaining, coupon, 0)]
        proposals = remaining
    return coupons


def _is_separated(circles: Pixels, coupon: Pixels, min_distance: float) -> Mask:
    """Return for each of `circles` whether it is beyond `min_distance` from `coupon` and barely overlaps it."""
    dx, dy, _ = (circles - coupon).T
    distances = np.hypot(dx, dy)
    required_distances = np.maximum(min_distance, 0.8 * (circles[:, 2] + coupon[2]))
    return np.asarray(distances > required_distances)


def _sample_rings(smoothed: Pixels, circles: Pixels, offsets: Pixels) -> Pixels:
    """Return the brightness at radial `offsets` from `circles`, with the shape (circles, offsets, rays)."""
    x, y, radius = circles.T[:, :, None, None]
    ring_radii = radius + offsets[:, None]
    columns = (x + ring_radii * _RAY_COSINES).astype(np.float32).reshape(-1, len(_RAY_ANGLES))
    rows = (y + ring_radii * _RAY_SINES).astype(np.float32).reshape(-1, len(_RAY_ANGLES))
    rings = cv2.remap(smoothed, columns, rows, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    return rings.reshape(len(circles), len(offsets), -1)


def _find_rim_offsets(smoothed: Pixels, circles: Pixels) -> Pixels:
    """Return for each circle and ray the radial offset at which the brightness decreases most steeply."""
    rings = _sample_rings(smoothed, circles, np.arange(-RIM_SEARCH_RADIUS_PX, RIM_SEARCH_RADIUS_PX + 1))
    steepest_indices = np.diff(rings, axis=1).argmin(1)
    return np.asarray(steepest_indices - RIM_SEARCH_RADIUS_PX + 0.5)


def _fit_rims(smoothed: Pixels, circles: Pixels) -> Pixels:
    """Return `circles` fitted to their rims by trimmed least squares, which discards the rays that hit pores."""
    rim_offsets = _find_rim_offsets(smoothed, circles)
    is_inlier = np.ones(rim_offsets.shape, bool)
    for _ in range(3):
        weighted_design = is_inlier[:, None] * _DESIGN_MATRIX.T
        normal_matrices = weighted_design @ _DESIGN_MATRIX
        right_hand_sides = weighted_design @ rim_offsets[..., None]
        corrections = np.linalg.solve(normal_matrices, right_hand_sides)[..., 0]
        residuals = abs(corrections @ _DESIGN_MATRIX.T - rim_offsets)
        max_residuals = np.sort(residuals)[:, MIN_INLIER_RAY_COUNT - 1, None]
        is_inlier = residuals <= np.maximum(1, max_residuals)
    return np.asarray(circles + corrections)


def _detect_rims(smoothed: Pixels, circles: Pixels) -> Mask:
    """Return for each of `circles` whether enough of its rays cross a bright-to-dark edge at its radius."""
    inner_levels, outer_levels = _sample_rings(smoothed, circles, np.array([-3, 3])).swapaxes(0, 1)
    has_contrast = inner_levels > outer_levels * (1 + MIN_RIM_CONTRAST)
    is_on_circle = abs(_find_rim_offsets(smoothed, circles)) < 2
    rim_fractions = (has_contrast & is_on_circle).mean(1)
    return np.asarray(rim_fractions >= MIN_RIM_FRACTION)

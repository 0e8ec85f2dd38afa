"""Coupon detection and pore thresholding, compared with the simulator's ground truth."""

import cv2
import numpy as np

from porelab.core.specs.annotation import AnnotatorSettings
from porelab.imaging.annotation.coupon_detection import find_coupons
from porelab.imaging.annotation.pipeline import annotate_image
from porelab.imaging.simulation.electron_optical import PLATE_COUNTS, simulate_plate

TUNED_SETTINGS = AnnotatorSettings(threshold_offset=24, erosions=0, dilations=0)


def compute_f1(first_mask, second_mask):
    return 2 * (first_mask & second_mask).sum() / (first_mask.sum() + second_mask.sum())


def assert_same_circles(actual, expected, tolerance_px):
    assert len(actual) == len(expected)
    for circle in expected:
        assert abs(np.array(actual) - circle).max(axis=1).min() < tolerance_px


def build_mosaic(tiles):
    """Arrange nine tiles of 256 px in column-major order, and pad the result to the paper's 795 px."""
    return np.pad(np.block([tiles[row::3] for row in range(3)]), (0, 27), "edge")


def test_find_coupons_returns_exactly_the_coupons_of_each_held_out_plate():
    for index in range(PLATE_COUNTS["train"], sum(PLATE_COUNTS.values())):
        plate = simulate_plate(index)
        assert_same_circles(find_coupons(plate.image, None, AnnotatorSettings(), 1), plate.coupons, tolerance_px=2)


def test_annotate_image_finds_all_coupons_and_the_same_pores_at_both_paper_resolutions():
    plates = [simulate_plate(index) for index in range(9)]
    image = build_mosaic([plate.image for plate in plates])
    ground_truth = build_mosaic([plate.pore_mask for plate in plates])
    expected_coupons = [
        (x + 256 * (index // 3), y + 256 * (index % 3), radius)
        for index, plate in enumerate(plates)
        for x, y, radius in plate.coupons
    ]
    low_resolution = annotate_image(image, TUNED_SETTINGS)
    high_resolution = annotate_image(cv2.resize(image, (2857, 2857), interpolation=cv2.INTER_CUBIC), TUNED_SETTINGS)
    assert len(expected_coupons) > 16 and image.shape == (795, 795)
    assert_same_circles(low_resolution.coupons, expected_coupons, tolerance_px=2)
    assert_same_circles(np.array(high_resolution.coupons) * 795 / 2857, expected_coupons, tolerance_px=2.5)
    resized_mask = cv2.resize(high_resolution.mask.astype(np.float32), (795, 795), interpolation=cv2.INTER_AREA) > 0.5
    assert compute_f1(resized_mask, low_resolution.mask) > 0.75
    assert compute_f1(resized_mask, ground_truth) > 0.5
    assert compute_f1(low_resolution.mask, ground_truth) > 0.5

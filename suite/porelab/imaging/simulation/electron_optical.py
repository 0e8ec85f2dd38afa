"""A seeded simulator of electron-optical images of a build plate, with exact pore masks."""

import math
from itertools import product
from typing import NamedTuple

import cv2
import numpy as np

from porelab.imaging.types import Mask, Pixels

VERSION = 1
"""Raise it when the output changes: run ids hash it instead of the images."""
PLATE_SIZE_PX = 256
PLATE_COUNTS = {"train": 340, "val": 43, "test": 43}
CLEAN_PLATE_FRACTION = 0.15
MAX_PORE_EXTENT_PX = 17

_Y, _X = np.mgrid[:PLATE_SIZE_PX, :PLATE_SIZE_PX].astype(np.float32)


class Plate(NamedTuple):
    """A simulated 8-bit image with its ground truth."""

    image: Pixels
    pore_mask: Mask
    coupons: list[tuple[float, float, float]]
    """Column, row and radius, in pixels."""


def simulate_plate(index: int) -> Plate:
    """Return the plate whose random seed is `index`."""
    rng = np.random.default_rng([VERSION, index])
    # Sintered powder is darker than the melted coupons, and has many pore-sized dark gaps.
    image = rng.uniform(0.3, 0.42) + 0.06 * _generate_smooth_noise(rng, 128)
    image = image + 0.025 * _generate_smooth_noise(rng, 12)
    pore_mask = np.zeros((PLATE_SIZE_PX, PLATE_SIZE_PX), bool)
    is_clean = rng.random() < CLEAN_PLATE_FRACTION
    coupons_per_row = int(rng.integers(2, 4))
    pitch = PLATE_SIZE_PX / coupons_per_row
    coupons: list[tuple[float, float, float]] = []
    for row, column in product(range(coupons_per_row), repeat=2):
        radius = pitch * rng.uniform(0.33, 0.42)
        cell_center = np.array([row, column]) + 0.5
        y, x = (cell_center + rng.uniform(-0.05, 0.05, 2)) * pitch
        window = np.s_[int(row * pitch) : int((row + 1) * pitch), int(column * pitch) : int((column + 1) * pitch)]
        is_coupon_clean = is_clean or rng.random() < 0.2
        pore_count = 0 if is_coupon_clean else 1 + rng.poisson(radius**2 / 170 * rng.uniform(0.3, 1.6))
        local_y, local_x = _Y[window] - np.float32(y), _X[window] - np.float32(x)
        _draw_coupon(rng, image[window], pore_mask[window], local_y, local_x, radius, pore_count)
        coupons.append((x, y, radius))
    return Plate(_simulate_detector(rng, image), pore_mask, coupons)


def _simulate_detector(rng: np.random.Generator, image: Pixels) -> Pixels:
    """Apply shading, blur, scan-line noise and shot noise to `image`, and quantize it to uint8."""
    angle = rng.uniform(0, 2 * np.pi)
    x_term = (_X - PLATE_SIZE_PX / 2) * np.cos(angle)
    y_term = (_Y - PLATE_SIZE_PX / 2) * np.sin(angle)
    ramp = (x_term + y_term) / PLATE_SIZE_PX
    gain = rng.uniform(0.7, 1.0)
    linear_shading = 1 + rng.uniform(0.1, 0.5) * ramp
    shading = gain * (linear_shading + 0.05 * _generate_smooth_noise(rng, 3))
    blurred = cv2.GaussianBlur((image * shading).astype(np.float32), (0, 0), rng.uniform(0.5, 1.0))
    scan_line_noise = rng.normal(0, 0.006, (PLATE_SIZE_PX, 1))
    noise_sigma = rng.uniform(0.015, 0.04) * np.sqrt(2 * blurred.clip(0))
    shot_noise = noise_sigma * rng.standard_normal(blurred.shape)
    noisy = (blurred + scan_line_noise + shot_noise).clip(0, 1)
    levels: Pixels = np.rint(255 * noisy)
    return levels.astype(np.uint8)


def _generate_smooth_noise(rng: np.random.Generator, grid_size: int) -> Pixels:
    """Return Gaussian noise on a square grid of `grid_size`, interpolated to the plate's size."""
    noise = rng.standard_normal((grid_size, grid_size), np.float32)
    return cv2.resize(noise, (PLATE_SIZE_PX, PLATE_SIZE_PX), interpolation=cv2.INTER_CUBIC)


def _draw_coupon(
    rng: np.random.Generator, image: Pixels, pore_mask: Mask, y: Pixels, x: Pixels, radius: float, pore_count: int
) -> None:
    """Draw into `image` and `pore_mask` in place. `y` and `x` are relative to the coupon's center."""
    distance = np.hypot(x, y)
    hatch_angle = rng.uniform(0, np.pi)
    hatch_position = x * math.cos(hatch_angle) + y * math.sin(hatch_angle)
    base_level = rng.uniform(0.58, 0.74)
    hatch_amplitude = rng.uniform(0.01, 0.045)
    hatch_phase = hatch_position * 2 * np.pi / rng.uniform(4, 9)
    surface = base_level + hatch_amplitude * np.sin(hatch_phase)
    rim_distance = (distance - radius) / 1.5
    surface += 0.07 * np.exp(-(rim_distance**2))

    # Swelling is a bump lit from one side. Its shadow is as dark as a pore, but is not labeled as one.
    light_angle = rng.uniform(0, 2 * np.pi)
    for _ in range(rng.poisson(2.0)):
        dy, dx = _shift_origin_randomly(rng, y, x, 0.8 * radius)
        sigma = rng.uniform(2.5, 8)
        squared_distance = dx**2 + dy**2
        bump = np.exp(-squared_distance / (2 * sigma**2))
        slope = (dx * math.cos(light_angle) + dy * math.sin(light_angle)) / sigma
        surface += rng.uniform(0.2, 0.42) * bump * (slope + 0.15)

    attenuation = np.zeros_like(surface)
    for _ in range(pore_count):
        dy, dx = _shift_origin_randomly(rng, y, x, radius - 4)
        window = np.ix_(abs(dy[:, 0]) < MAX_PORE_EXTENT_PX, abs(dx[0]) < MAX_PORE_EXTENT_PX)
        pore = _generate_pore_mask(rng, dy[window], dx[window], hatch_angle) & (distance[window] < radius - 1.5)
        attenuation[window] = np.maximum(attenuation[window], pore * rng.uniform(0.2, 0.65))
        pore_mask[window] |= pore
    coverage = np.clip(radius + 0.5 - distance, 0, 1)
    image += coverage * (surface * (1 - attenuation) - image)


def _shift_origin_randomly(rng: np.random.Generator, y: Pixels, x: Pixels, max_radius: float) -> tuple[Pixels, Pixels]:
    """Return `y` and `x` relative to a point drawn uniformly from the disk of `max_radius`."""
    radius = max_radius * np.sqrt(rng.random())
    angle = rng.uniform(0, 2 * np.pi)
    origin_y = np.float32(radius * np.sin(angle))
    origin_x = np.float32(radius * np.cos(angle))
    return y - origin_y, x - origin_x


def _generate_pore_mask(rng: np.random.Generator, y: Pixels, x: Pixels, hatch_angle: float) -> Mask:
    """Return a round gas pore, or an irregular lack-of-fusion void that is aligned with the scan tracks."""
    radius = float(np.clip(rng.lognormal(0.8, 0.4), 1.2, 6))
    is_elongated = rng.random() < 0.4
    stretch = np.sqrt(rng.uniform(1.8, 4.5) if is_elongated else rng.uniform(1, 1.3))
    angle = hatch_angle + rng.normal(0, 0.25)
    cos, sin = np.cos(angle), np.sin(angle)
    u = (x * cos + y * sin) * stretch
    v = (y * cos - x * sin) / stretch
    lobe_amplitude = rng.uniform(0, 0.3 if is_elongated else 0.08)
    lobe_phase = 3 * np.arctan2(v, u) + rng.uniform(0, 2 * np.pi)
    lobes = lobe_amplitude * np.cos(lobe_phase)
    mask: Mask = np.hypot(u, v) <= radius * (1 + lobes)
    return mask

"""A seeded simulator of polished sections, with synthetic pores of known type."""

from functools import lru_cache
from typing import NamedTuple

import cv2
import numpy as np

from porelab.core.specs.poretypes import KEYHOLE, LACK_OF_FUSION, PROCESS
from porelab.imaging.types import Mask, Pixels

VERSION = 1
"""Raise it when the output changes: run ids hash it instead of the images."""
SECTION_SIZE_PX = 768
PIXEL_SIZE_UM = 2.0
SECTION_COUNTS = {"train": 10, "val": 4, "test": 12}
MIN_PORE_GAP_PX = 7


class PoreDistribution(NamedTuple):
    """The statistics of one pore type. The two means are from the paper's Table A2; the rest are porelab's choices."""

    mean_area_um2: float
    mean_aspect_ratio: float
    log_area_sigma: float
    outline_roughness: float
    count_range: tuple[int, int]
    """The number of pores per section; the upper bound is exclusive."""


PORE_DISTRIBUTIONS = {
    LACK_OF_FUSION: PoreDistribution(29_000, 1.972, 0.5, 0.17, (2, 5)),
    KEYHOLE: PoreDistribution(18_000, 1.211, 0.5, 0.04, (2, 6)),
    PROCESS: PoreDistribution(85.9, 1.397, 0.45, 0.03, (15, 45)),
}


@lru_cache(maxsize=32)
def simulate_section(index: int) -> tuple[Pixels, Pixels]:
    """Return the 8-bit image and the class map of the section whose random seed is `index`."""
    rng = np.random.default_rng([VERSION, 6, index])
    y, x = np.mgrid[-1 : 1 : SECTION_SIZE_PX * 1j, -1 : 1 : SECTION_SIZE_PX * 1j].astype(np.float32)
    is_mount = np.zeros(x.shape, bool)
    if rng.random() < 0.7:
        mount_angle = rng.integers(4) * np.pi / 2 + rng.normal(0, 0.15)
        projection = x * np.cos(mount_angle) + y * np.sin(mount_angle)
        is_mount = projection + 0.012 * _generate_texture(rng, 12) > rng.uniform(0.7, 0.85)
    class_map = np.zeros(x.shape, np.uint8)
    is_occupied = is_mount.copy()
    for pore_type, distribution in PORE_DISTRIBUTIONS.items():
        for _ in range(rng.integers(*distribution.count_range)):
            _insert_pore(_generate_pore_mask(pore_type, rng), pore_type, class_map, is_occupied, rng)

    metal_levels = 1 + 0.02 * _generate_texture(rng, 1.5) + 0.015 * _generate_texture(rng, 8)
    for _ in range(rng.integers(2, 9)):
        start, end = rng.integers(-200, SECTION_SIZE_PX + 200, (2, 2)).tolist()
        scratch = cv2.line(np.zeros_like(class_map), start, end, 255, 1, cv2.LINE_AA)
        metal_levels -= scratch * (rng.uniform(0.1, 0.4) / 255)
    # All pore types are equally dark, so that only size and shape distinguish them.
    pore_levels = rng.uniform(0.08, 0.22) + 0.02 * _generate_texture(rng, 3)
    image = np.where(class_map > 0, pore_levels, metal_levels)
    mount_levels = rng.uniform(0.15, 0.45) + 0.04 * _generate_texture(rng, 2)
    image = np.where(is_mount, mount_levels, image)
    vignetting = 1 - rng.uniform(0.05, 0.2) * (x**2 + y**2)
    x_gradient = rng.uniform(-0.08, 0.08) * x
    y_gradient = rng.uniform(-0.08, 0.08) * y
    illumination = vignetting + x_gradient + y_gradient
    image = cv2.GaussianBlur(image, (0, 0), rng.uniform(0.5, 0.8)) * illumination * rng.uniform(130, 210)
    noise = rng.normal(0, rng.uniform(2, 5), x.shape)
    levels = np.rint(image + noise)
    return levels.clip(0, 255).astype(np.uint8), class_map


def _generate_texture(rng: np.random.Generator, sigma_px: float) -> Pixels:
    """Return Gaussian noise, blurred by `sigma_px` and scaled to unit variance."""
    noise = rng.standard_normal((SECTION_SIZE_PX, SECTION_SIZE_PX), np.float32)
    texture = cv2.GaussianBlur(noise, (0, 0), sigma_px)
    return np.asarray(texture / texture.std())


def _generate_outline(distribution: PoreDistribution, rng: np.random.Generator) -> Pixels:
    """Return the vertices of a random pore as complex numbers, in pixels from its center."""
    sigma = distribution.log_area_sigma
    area_px = max(9, distribution.mean_area_um2 / PIXEL_SIZE_UM**2 * rng.lognormal(-(sigma**2) / 2, sigma))
    aspect_ratio = 1 + rng.gamma(4, (distribution.mean_aspect_ratio - 1) / 4)
    rotation = rng.uniform(0, np.pi)
    angles = np.linspace(0, 2 * np.pi, 256, endpoint=False)
    frequencies = np.arange(3, 14)[:, None]
    amplitudes = rng.normal(size=frequencies.shape) * (3 / frequencies) ** 1.5
    phases = frequencies * angles + rng.uniform(0, 7, frequencies.shape)
    harmonics = amplitudes * np.cos(phases)
    log_radii = distribution.outline_roughness * harmonics.sum(axis=0)
    outline: Pixels = np.exp(log_radii + 1j * angles)
    outline = outline.real * aspect_ratio + 1j * outline.imag
    outline = outline * np.exp(1j * rotation)
    cross_products = (outline.conj() * np.roll(outline, 1)).imag
    shoelace_area = abs(cross_products.sum() / 2)
    scaled_outline: Pixels = outline * np.sqrt(area_px / shoelace_area)
    return scaled_outline


def _generate_pore_mask(pore_type: int, rng: np.random.Generator) -> Mask:
    outline = _generate_outline(PORE_DISTRIBUTIONS[pore_type], rng)
    extent_px = int(abs(outline).max()) + 2
    vertices = np.stack([outline.real, outline.imag], axis=1)
    vertices = vertices + extent_px + rng.random(2)
    # Supersampled by a factor of 4, so that small pores get their correct area.
    supersampled_vertices = np.rint(4 * vertices).astype(np.int32)
    supersampled = cv2.fillPoly(np.zeros((8 * extent_px + 8,) * 2, np.uint8), [supersampled_vertices], 255)
    coverage = cv2.resize(supersampled, None, fx=0.25, fy=0.25, interpolation=cv2.INTER_AREA)
    pore = (coverage > 140).view(np.uint8)
    particle_count = rng.poisson(1.2) if pore_type == LACK_OF_FUSION else 0
    for _ in range(particle_count):
        # An unmelted powder particle, of 20 to 45 µm, is loose in the void or attached to its wall.
        row, column = rng.choice(np.argwhere(pore)).tolist()
        cv2.circle(pore, (column, row), round(rng.uniform(10, 22.5) / PIXEL_SIZE_UM), 0, cv2.FILLED)
    _, labels, statistics, _ = cv2.connectedComponentsWithStats(pore, connectivity=4)
    largest_label = 1 + statistics[1:, cv2.CC_STAT_AREA].argmax()
    return np.asarray(labels == largest_label)


def _insert_pore(pore: Mask, pore_type: int, class_map: Pixels, is_occupied: Mask, rng: np.random.Generator) -> None:
    """Draw `pore` at the first unoccupied one of 40 random positions. It is dropped if there is none."""
    padded_pore = np.pad(pore, MIN_PORE_GAP_PX)
    kernel = np.ones((2 * MIN_PORE_GAP_PX + 1,) * 2, np.uint8)
    clearance_mask = cv2.dilate(padded_pore.view(np.uint8), kernel) > 0
    size_px = len(clearance_mask)
    for top, left in rng.integers(max(1, SECTION_SIZE_PX - size_px), size=(40, 2)):
        window = np.s_[top : top + size_px, left : left + size_px]
        if size_px < SECTION_SIZE_PX and not is_occupied[window][clearance_mask].any():
            class_map[window][padded_pore] = pore_type
            is_occupied[window] |= padded_pore
            return

"""Synthetic sections with circular pores of known size, generated independently of porelab."""

import numpy as np
from scipy.ndimage import gaussian_filter

PORE_RADII_PX = [5, 6, 8, 10, 13, 17, 22, 30, 40, 7, 9, 12]


def make_synthetic_section(
    radii=PORE_RADII_PX, noise=5.0, vignette=0.45, pore_brightness=0.15, seed=0, shape=(600, 800)
):
    """Return an 8-bit section with one pore for each of `radii`, and each pore's (x, y, radius)."""
    rng = np.random.default_rng(seed)
    rows, columns = np.indices(shape)
    discs = [
        (100 + 200 * (index % 4) + rng.random(), 100 + 200 * (index // 4) + rng.random(), radius)
        for index, radius in enumerate(radii)
    ]
    pore_coverage = sum(
        ((radius + 0.5 - np.hypot(columns - x, rows - y)).clip(0, 1) for x, y, radius in discs), np.zeros(shape)
    )
    illumination = 1 - vignette * ((2 * rows / shape[0] - 1) ** 2 + (2 * columns / shape[1] - 1) ** 2) / 2
    image = 200 * illumination * gaussian_filter(1 - (1 - pore_brightness) * pore_coverage, 0.6) + rng.normal(
        0, noise, shape
    )
    return np.rint(image).clip(0, 255).astype(np.uint8), discs

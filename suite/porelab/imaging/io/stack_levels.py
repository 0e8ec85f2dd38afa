"""Level statistics that the slices of a stack, or the images of a data set, share."""

import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from porelab.core.errors import InputError
from porelab.imaging.io.decoding import MAX_PAGE_PIXELS, DecodedImage, decode_image
from porelab.imaging.io.levels import LevelRange, LevelStatistics, measure_levels, merge_statistics
from porelab.imaging.io.page_conversion import is_deep_gray

MAX_SAMPLED_PAGES = 16
MAX_SAMPLED_PIXELS = 200_000_000
MAX_METAL_LEVEL_DIFFERENCE = 0.25
"""As a fraction of the stack's contrast. An image that differs by more is another scan or exposure."""


def measure_stack_levels(pages: Sequence[tuple[Path, int]]) -> LevelStatistics | None:
    """Return the merged statistics of an evenly spaced sample of `pages`, each a path and a page index.

    Return None if no sampled page is deep gray. Unreadable pages are skipped: their own processing reports them.
    """
    statistics, pixel_count = [], 0
    indices = np.linspace(0, len(pages) - 1, min(len(pages), MAX_SAMPLED_PAGES)).round().astype(int)
    # Central slices come first, because the ends of a scan may be only air.
    for index in sorted(indices.tolist(), key=lambda index: abs(2 * index - len(pages) + 1)):
        path, page_index = pages[index]
        with suppress(InputError):
            image = decode_image(path, page_index, MAX_PAGE_PIXELS)
            pixel_count += math.prod(image.array.shape[:2])
            if is_deep_gray(image):
                statistics.append(measure_levels(image.array))
        if pixel_count > MAX_SAMPLED_PIXELS:
            break
    return merge_statistics(statistics) if statistics else None


def select_statistics(page: LevelStatistics, stack: LevelStatistics | None) -> LevelStatistics:
    """Return the statistics of a page's `stack`, or those of the `page` itself if it is from another scan."""
    if stack is None or (stack.native_range and not page.native_range):
        return page
    tolerance = MAX_METAL_LEVEL_DIFFERENCE * stack.contrast
    has_same_metal = abs(page.metal - stack.metal) <= tolerance and page.low >= stack.low - tolerance
    is_air = stack.has_dark_mode and abs(page.metal - stack.dark) <= tolerance and not page.has_dark_samples
    return stack if has_same_metal or is_air else page


def select_section_range(statistics: LevelStatistics, black_level: float | None) -> LevelRange:
    """Return the range for pore detection, which compares levels by ratio and so needs any offset removed.

    Raise `InputError` if `black_level`, the user's value for black, is not below the metal's level.
    """
    if black_level is None:
        return (None if statistics.has_offset else statistics.native_range) or statistics.estimate_range()
    if black_level >= statistics.metal:
        raise InputError(f"black_level={black_level:g} is not below the metal's level, {statistics.metal:g}.")
    return (statistics.native_range if black_level == 0 else None) or statistics.build_range(black_level)


def has_attenuation_values(image: DecodedImage, statistics: LevelStatistics) -> bool:
    """Return whether `image` is a noisy specimen in air, in floats whose range is not that of a probability map."""
    has_probability_range = 0.5 < statistics.high <= 1.25
    return (
        image.array.dtype.kind == "f"
        and statistics.has_dark_mode
        and statistics.noise > 0
        and not has_probability_range
    )


def estimate_shared_range(pages: Sequence[tuple[Path, int]]) -> LevelRange | None:
    """Return one range for all `pages`, which is their native range if they fit it; None if they are 8-bit or color."""
    statistics = measure_stack_levels(pages)
    return None if statistics is None else statistics.native_range or statistics.estimate_range()

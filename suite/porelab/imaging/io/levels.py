"""The black and white levels of signed, offset and floating-point data, whose sample type defines neither."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from porelab.imaging.types import Pixels

MAX_SAMPLE_COUNT = 2**20
OUTLIER_COUNT = 20
"""This many extreme samples are ignored, so that dead and hot pixels do not set the levels."""
MIN_CONTRAST_TO_NOISE = 6
UNIFORM_LEVEL_TO_NOISE = 40
MIN_OFFSET_FRACTION = 0.5
"""Pores brighter than this fraction of the metal's level indicate an offset."""
WHITE_HEADROOM = 1.25
MIN_UNIT_RANGE_MAXIMUM = 1 / 256
"""Floats below this would keep fewer than 256 gray levels if 1 were white."""


class LevelRange(NamedTuple):
    """The sample values that map to the gray levels 0 and 65,535."""

    black: float
    white: float


@dataclass(frozen=True)
class LevelStatistics:
    """Robust statistics of the finite samples of a page, in the file's units."""

    native_range: LevelRange | None
    """0 to 65,535 for integers or 0 to 1 for floats, if the samples are in that range; otherwise None."""
    low: float
    high: float
    dark: float
    """The median of the dark class: pores and air."""
    metal: float
    """The median of the bright class."""
    noise: float
    has_dark_mode: bool = False
    """Whether the histogram has a second mode below `metal`."""

    @property
    def contrast(self) -> float:
        return self.metal - self.low

    @property
    def has_dark_samples(self) -> bool:
        """Whether `low` is further below `metal` than noise explains."""
        return self.contrast > MIN_CONTRAST_TO_NOISE * self.noise

    @property
    def has_offset(self) -> bool:
        """Whether pores or air form a separate mode whose level is far above 0."""
        return self.has_dark_mode and self.dark > MIN_OFFSET_FRACTION * self.metal > 0

    def estimate_range(self) -> LevelRange:
        """Return a range in which pores are nearly black, and the noise of a pore-free page is not amplified."""
        black = self.low if self.has_offset else min(0, self.low)
        if not self.has_dark_samples:
            black = min(black, self.metal - UNIFORM_LEVEL_TO_NOISE * self.noise)
        return self.build_range(black)

    def build_range(self, black: float) -> LevelRange:
        """Return the range from `black` to a level that saturates no metal."""
        return LevelRange(black, black + WHITE_HEADROOM * (self.high - black if self.high > black else 1))


def has_deep_samples(array: Pixels) -> bool:
    """Return whether `array` has a sample type other than bool and uint8."""
    return array.dtype not in (bool, np.uint8)


def find_native_range(array: Pixels) -> LevelRange | None:
    """Return the conventional range of the sample type of `array`, or None if its values do not fit that range."""
    if array.dtype == np.uint16:
        return LevelRange(0, 65535)
    if array.dtype.kind != "f":
        return LevelRange(0, 65535) if array.min() >= 0 and int(array.max()) <= 65535 else None
    is_finite = np.isfinite(array)
    minimum, maximum = array.min(where=is_finite, initial=0), array.max(where=is_finite, initial=0)
    return LevelRange(0, 1) if minimum >= 0 and (maximum == 0 or MIN_UNIT_RANGE_MAXIMUM <= maximum <= 1) else None


def measure_levels(array: Pixels) -> LevelStatistics:
    """Return the statistics of `array`, without NaN and without the constant padding around a CT reconstruction."""
    step = math.ceil(math.sqrt(array.size / MAX_SAMPLE_COUNT))
    samples = array[::step, ::step].astype(np.float64)
    values = np.sort(samples[np.isfinite(samples)])
    native_range = find_native_range(array)
    if not len(values):
        return LevelStatistics(native_range, 0, 0, 0, 0, 0)
    if array.dtype == np.uint16 and values[0] < 65535:
        values = values[values < 65535]  # White text boxes are not metal.
    corners = array[[0, 0, -1, -1], [0, -1, 0, -1]]
    if np.count_nonzero(corners == values[0]) >= 3 and values[0] < values[-1]:
        unpadded = _summarize_values(values[values > values[0]], native_range)
        is_separated = unpadded.low - values[0] > unpadded.contrast / 2
        if unpadded.has_dark_mode or (unpadded.has_dark_samples and is_separated):
            return unpadded
    return _summarize_values(values, native_range)


def merge_statistics(pages: Sequence[LevelStatistics]) -> LevelStatistics:
    """Return the statistics of a stack or data set: those of its highest-contrast page, with the range of all."""
    reference = max(pages, key=lambda page: page.contrast)
    native_ranges = {page.native_range for page in pages}
    native_range = native_ranges.pop() if len(native_ranges) == 1 else None
    return replace(reference, native_range=native_range, high=max(page.high for page in pages))


def rescale_to_16_bit(array: Pixels, level_range: LevelRange) -> Pixels:
    """Map `level_range` linearly to uint16. Values outside it are clipped, and non-finite values become 0."""
    if array.dtype == np.uint16 and level_range == (0, 65535):
        return array
    black, white = level_range
    # float32 data in the range 0 to 1 is rounded in its own precision, which stored runs depend on.
    values = array if array.dtype == np.float32 and level_range == (0, 1) else array.astype(np.float64)
    levels = (values.clip(black, white) - black) * (65535 / (white - black))
    levels[~np.isfinite(values)] = 0
    return np.asarray(np.rint(levels), np.uint16)


def _summarize_values(values: Pixels, native_range: LevelRange | None) -> LevelStatistics:
    """`values` is sorted in ascending order."""
    outlier_count = min(OUTLIER_COUNT, len(values) // 1000)
    low, high = float(values[outlier_count]), float(values[-1 - outlier_count])
    midpoint = (low + values[len(values) * 95 // 100]) / 2
    dark_values, bright_values = np.split(values, [np.searchsorted(values, midpoint)])
    metal = float(bright_values[len(bright_values) // 2])
    dark = float(dark_values[len(dark_values) // 2]) if len(dark_values) else low
    deviations = abs(bright_values - metal)
    noise = 1.4826 * float(np.median(deviations))
    statistics = LevelStatistics(native_range, low, high, dark, metal, noise)
    if not statistics.has_dark_samples:
        return statistics
    # The histogram of texture or scratches increases monotonically toward the metal. That of pores has a valley.
    counts = np.diff(np.searchsorted(values, np.linspace(low, metal, 11)))
    peak_count = counts[:5].max()
    valley_count = counts[max(3, int(counts[:5].argmax())) : 9].min()
    return replace(statistics, has_dark_mode=bool(peak_count > 1.5 * valley_count + 3 * math.sqrt(peak_count)))

"""The normalized samples of one mask file, and the summary of its values from which their meaning is inferred.

A value is an integer: a gray level, a palette index, or `COLOR_OFFSET` plus a color as 0xRRGGBB.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import cv2
import numpy as np

from porelab.core.errors import InputError
from porelab.imaging.io.bit_depth import infer_white_level
from porelab.imaging.io.decoding import DecodedImage
from porelab.imaging.tiling import iterate_strips
from porelab.imaging.types import LabelImage, Mask, Pixels

COLOR_OFFSET = 1 << 40
MAX_CLASS_INDEX = 32
NAN_VALUE = -(1 << 30)
"""The value of the NaN pixels of a floating-point mask."""
MAX_FLAT_RANGE = 32
"""A pixel is flat if the levels of its 3 x 3 neighborhood differ by at most this, which tolerates JPEG noise."""
COLOR_STEP = 17
"""The colors of a soft mask are rounded to multiples of this, which bounds the size of its summary."""
SHARPENING_SIZE_PX = 5

Histogram = dict[int, int]
"""The pixel count of each value that occurs."""


@dataclass(frozen=True)
class ValueSummary:
    """The histograms of one mask, which give its pixel counts under any class map."""

    counts: Histogram = field(default_factory=dict)
    """For a soft mask, the histogram of `compute_levels`."""
    palette: dict[int, int] = field(default_factory=dict)
    """The color of each value, if the values are palette indices."""
    sharpened_counts: Histogram = field(default_factory=dict)
    """The histogram of `enhance_edges`; empty unless the mask is soft."""
    flat_counts: Histogram = field(default_factory=dict)
    """The histogram of a soft mask's flat pixels, whose modes are its classes."""
    is_probability: bool = False
    white_level: int = 0
    """The sample value that became the level 255, in a soft mask of more than 8 bits; otherwise 0."""

    @property
    def is_soft(self) -> bool:
        """Whether the mask has anti-aliased edges, compression artifacts or probabilities."""
        return bool(self.sharpened_counts) or self.is_probability

    def count_bright_pixels(self) -> int:
        """Return the number of pixels above half the maximum level, or above 0 if the levels are class indices."""
        levels = {value: max(decode_color(self.palette.get(value, value))) for value in self.counts}
        max_level = max(levels.values(), default=0)
        threshold = 0 if max_level <= MAX_CLASS_INDEX and not self.is_probability else max_level / 2
        return sum(count for value, count in self.counts.items() if levels[value] > threshold)

    def to_json(self) -> list[Any]:
        """Return a list for `from_json`. It is part of the image index, so raise that VERSION to change it."""
        mappings = (self.counts, self.palette, self.sharpened_counts, self.flat_counts)
        return [
            *([list(mapping), list(mapping.values())] for mapping in mappings),
            self.is_probability,
            self.white_level,
        ]

    @classmethod
    def from_json(cls, row: list[Any]) -> "ValueSummary":
        counts, palette, sharpened_counts, flat_counts = (dict(zip(*columns, strict=True)) for columns in row[:4])
        return cls(counts, palette, sharpened_counts, flat_counts, *row[4:])


def is_color(value: int) -> bool:
    return value >= COLOR_OFFSET


def encode_color(color: Sequence[int]) -> int:
    """Return the value of the RGB `color`, which is its level if it is gray."""
    red, green, blue = map(int, color)
    return red if red == green == blue else COLOR_OFFSET + (red << 16 | green << 8 | blue)


def decode_color(value: int) -> tuple[int, int, int]:
    """Return the RGB channels of `value`."""
    return (value >> 16 & 255, value >> 8 & 255, value & 255) if is_color(value) else (value, value, value)


def format_value(value: int) -> str:
    """Return `value` as a key of `mask_classes`."""
    return f"#{value - COLOR_OFFSET:06x}" if is_color(value) else "nan" if value == NAN_VALUE else str(value)


def to_label_image(image: DecodedImage) -> LabelImage:
    """Return the samples of `image` as integers or 8-bit RGB, with transparent pixels as 0.

    Raise `InputError` for channels or floating-point values that are neither labels nor probabilities.
    """
    samples = image.array
    if samples.dtype == bool:
        # Pillow stores True as 255, so the bytes of a boolean array are not always 0 and 1.
        samples = np.where(samples, np.uint8(255), np.uint8(0))
    if image.palette is not None:
        indices = samples if samples.ndim == 2 else samples[..., 0]
        if image.palette_alpha is None:
            return LabelImage(indices, image.palette)
        return LabelImage(indices, _apply_palette_alpha(indices, image.palette, image.palette_alpha))
    if samples.ndim == 3:
        samples = _merge_channels(samples, image)
    if samples.dtype.kind != "f":
        return LabelImage(samples)
    is_nan = np.isnan(samples)
    samples = np.where(is_nan, 0, samples)
    rounded = np.rint(samples)
    is_fractional = bool((rounded != samples).any())
    min_value, max_value = float(samples.min()), float(samples.max())
    if max(-min_value, max_value) >= 2**31 or (is_fractional and (min_value < -0.25 or max_value > 256)):
        raise InputError(
            f"{image.path} has values from {min_value:g} to {max_value:g}, which are neither labels nor "
            "probabilities. Save the mask as integers, or as probabilities from 0 to 1."
        )
    is_probability = is_fractional and max_value <= 1.25
    if is_probability:
        # Exactly the probabilities above 0.5 become levels of 128 or more.
        rounded = np.ceil(256 * samples) - 1
    if is_fractional:
        rounded = rounded.clip(0, 255)
    dtype = np.uint8 if is_fractional and not is_nan.any() else np.int32
    labels = rounded.astype(dtype)
    if dtype is np.int32:
        labels[is_nan] = NAN_VALUE
    return LabelImage(labels, is_probability=is_probability)


def _apply_palette_alpha(indices: Pixels, palette: Pixels, alpha: Pixels) -> Pixels:
    """Return `palette` premultiplied by `alpha`, or `alpha` as gray if the visible pixels of `indices` are black."""
    used_indices = list({index for rows in iterate_strips(indices.shape) for index in count_values(indices[rows])})
    used_colors, used_alpha = (table.take(used_indices, axis=0, mode="clip") for table in (palette, alpha))
    if used_alpha.min() < used_alpha.max() and not used_colors[used_alpha > 0].any():
        return np.repeat(alpha[:, None], 3, axis=1)
    opacity = np.minimum(1, alpha[:, None] / max(1, int(used_alpha.max())))
    return np.asarray(np.rint(palette * opacity), np.uint8)


def _merge_channels(samples: Pixels, image: DecodedImage) -> Pixels:
    colors = samples[..., :-1] if image.has_alpha else samples
    if image.has_alpha:
        alpha = samples[..., -1]
        if alpha.min() < alpha.max():
            # On a transparent layer whose visible pixels are all black, the alpha channel is the mask.
            if not colors[alpha > 0].any():
                return alpha
            opacity = alpha[..., None] / np.float32(alpha.max())
            premultiplied = colors * opacity
            colors = premultiplied if samples.dtype.kind == "f" else np.rint(premultiplied).astype(samples.dtype)
        elif not alpha.any() and (colors == colors[0, 0]).all():
            return alpha
    if all(np.array_equal(colors[..., 0], colors[..., channel]) for channel in range(1, colors.shape[2])):
        return np.ascontiguousarray(colors[..., 0])
    if colors.shape[2] != 3 or colors.dtype.kind != "u":
        raise InputError(
            f"{image.path} has {colors.shape[2]} different channels of type {colors.dtype}, so its defect channel is "
            "unknown. Save only that channel, or the class indices."
        )
    if colors.itemsize > 1:
        return cv2.convertScaleAbs(colors, alpha=255 / infer_white_level(int(colors.max())))
    return np.ascontiguousarray(colors)


def encode_values(samples: Pixels) -> Pixels:
    """Return the value of each pixel of the gray or RGB `samples`."""
    if samples.ndim == 2:
        return samples
    red, green, blue = (samples[..., channel].astype(np.int64) for channel in range(3))
    is_gray = (red == green) & (green == blue)
    packed = red << 16 | green << 8 | blue
    return np.where(is_gray, red, packed + COLOR_OFFSET)


def count_values(values: Pixels) -> Histogram:
    """Return the histogram of the array `values`, of at most 2**24 elements, which float32 counts exactly."""
    if values.dtype == np.uint8 and values.size:
        counts = cv2.calcHist([values], [0], None, [256], [0, 256]).ravel()
        distinct_values = counts.nonzero()[0]
        counts = counts[distinct_values].astype(np.int64)
    else:
        distinct_values, counts = np.unique(values, return_counts=True)
    return dict(zip(distinct_values.tolist(), counts.tolist(), strict=True))


def iterate_color_strips(labels: LabelImage) -> Iterator[tuple[slice, Pixels]]:
    """Yield the rows and the samples of each strip of `labels`, with palette indices replaced by their colors."""
    for rows in iterate_strips(labels.samples.shape):
        strip = labels.samples[rows]
        yield rows, strip if labels.palette is None else labels.palette.take(strip, axis=0, mode="clip")


def iterate_8_bit_strips(labels: LabelImage) -> Iterator[tuple[slice, Pixels]]:
    """Yield the strips of `iterate_color_strips` as uint8, rescaled if the mask has more than 8 bits."""
    white_level = _infer_mask_white_level(labels)
    for rows, strip in iterate_color_strips(labels):
        if strip.dtype != np.uint8:
            scale = 256 / (1 + white_level)
            scaled = strip * scale
            strip = scaled.clip(0, 255).astype(np.uint8)
        yield rows, strip


def _infer_mask_white_level(labels: LabelImage) -> int:
    return 0 if labels.samples.dtype == np.uint8 else infer_white_level(min(int(labels.samples.max()), 65535))


def compute_levels(samples: Pixels) -> Pixels:
    """Return the largest channel of each pixel, so that no color counts as dark."""
    if samples.ndim == 2:
        return samples
    levels: Pixels = np.maximum(samples[..., 0], samples[..., 1])
    return np.maximum(levels, samples[..., 2])


def enhance_edges(samples: Pixels) -> Pixels:
    """Return the values of the 8-bit `samples` with each channel set to the nearer of its local extrema.

    This cuts every edge at half its own height, so the edge of a bright class is not read as a dark class.
    """
    local_min, local_max = _find_local_extrema(samples, SHARPENING_SIZE_PX)
    is_upper = samples - local_min > local_max - samples
    return _quantize_colors(np.where(is_upper, local_max, local_min))


def _quantize_colors(samples: Pixels) -> Pixels:
    if samples.ndim == 2:
        return samples
    steps = np.rint(np.arange(256) / COLOR_STEP)
    return encode_values(cv2.LUT(samples, (COLOR_STEP * steps).astype(np.uint8)))


def _find_local_extrema(samples: Pixels, size_px: int = 3) -> tuple[Pixels, Pixels]:
    kernel = np.ones((size_px, size_px), np.uint8)
    return cv2.erode(samples, kernel), cv2.dilate(samples, kernel)


def summarize_values(labels: LabelImage, can_be_soft: bool = True) -> ValueSummary:
    """Return the summary of `labels`. Unless `can_be_soft`, each value is a label, whatever its neighbors are."""
    counts: Counter[int] = Counter()
    for rows in iterate_strips(labels.samples.shape):
        counts.update(count_values(encode_values(labels.samples[rows])))
    if labels.is_probability:
        return ValueSummary(dict(counts), is_probability=True)
    if can_be_soft and len(counts) > 3 and min(counts) >= 0 and _has_soft_edges(labels):
        return _summarize_soft_values(labels)
    if labels.palette is None:
        return ValueSummary(dict(counts))
    colors = labels.palette.take(list(counts), axis=0, mode="clip")
    return ValueSummary(dict(counts), dict(zip(counts, map(encode_color, colors.tolist()), strict=True)))


def _has_soft_edges(labels: LabelImage) -> bool:
    """Most values of a soft mask lie between a lower and a higher neighbor, or are noise. Those of labels do not."""
    counts: Counter[int] = Counter()
    transition_counts: Counter[int] = Counter()
    for _, strip in iterate_color_strips(labels):
        samples = strip if strip.dtype in (np.uint8, np.uint16) else strip.astype(np.float32)
        local_min, local_max = _find_local_extrema(samples)
        is_transition = compute_levels((local_min < samples) & (samples < local_max))
        values = encode_values(strip)
        is_transition = is_transition | _detect_noise(values)
        counts.update(count_values(values))
        transition_counts.update(count_values(values[is_transition]))
    transition_value_count = sum(
        2 * transition_count > counts[value] for value, transition_count in transition_counts.items()
    )
    return transition_value_count >= max(2, (len(counts) - 2) / 2)


def _detect_noise(values: Pixels) -> Mask:
    """Return True where a pixel equals none of its four neighbors, although one of them is not 0."""
    padded = np.pad(values, 1)
    neighbors = [padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:]]
    has_equal_neighbor = np.logical_or.reduce([neighbor == values for neighbor in neighbors])
    has_nonzero_neighbor = np.logical_or.reduce([neighbor != 0 for neighbor in neighbors])
    return np.asarray(has_nonzero_neighbor & ~has_equal_neighbor)


def _summarize_soft_values(labels: LabelImage) -> ValueSummary:
    level_counts: Counter[int] = Counter()
    sharpened_counts: Counter[int] = Counter()
    flat_counts: Counter[int] = Counter()
    for _, strip in iterate_8_bit_strips(labels):
        local_min, local_max = _find_local_extrema(strip)
        is_flat = compute_levels(local_max - local_min) <= MAX_FLAT_RANGE
        level_counts.update(count_values(compute_levels(strip)))
        sharpened_counts.update(count_values(enhance_edges(strip)))
        flat_counts.update(count_values(_quantize_colors(strip)[is_flat]))
    return ValueSummary(
        dict(level_counts), {}, dict(sharpened_counts), dict(flat_counts), white_level=_infer_mask_white_level(labels)
    )

"""Conversion of gray levels between bit depths."""

import numpy as np

from porelab.imaging.types import Pixels

SENSOR_BIT_DEPTHS = (8, 10, 12, 14, 16)


def infer_white_level(max_level: int) -> int:
    """Return the white level of the smallest sensor bit depth that holds `max_level`.

    A 12-bit sensor uses only 12 bits of a 16-bit file.
    """
    return int(next(2**bit_depth - 1 for bit_depth in SENSOR_BIT_DEPTHS if max_level < 2**bit_depth))


def quantize_levels(image: Pixels, white_level: int, dtype: str) -> Pixels:
    """Rescale `image` from the range 0 to `white_level` to the non-negative range of the integer type `dtype`."""
    scale = np.float32(np.iinfo(dtype).max / white_level)
    rounded = np.rint(image * scale)
    return np.asarray(rounded, dtype)


def rescale_to_8_bit(image: Pixels) -> Pixels:
    """Return `image` as uint8 for display or annotation, with a white level inferred from this image alone."""
    if image.dtype == np.uint8:
        return image
    return quantize_levels(image, infer_white_level(int(image.max())), "uint8")

"""The fingerprint of an image: all that the search for related images needs, apart from verifying candidates."""

import base64
from typing import NamedTuple

import numpy as np

from porelab.imaging.datasets.leakage.features import FEATURE_DTYPE, extract_features
from porelab.imaging.datasets.leakage.seams import hash_border_lines
from porelab.imaging.datasets.leakage.whole_frames import compute_frame_signs
from porelab.imaging.types import Pixels


class Fingerprint(NamedTuple):
    """The input of each of the three detectors."""

    frame_signs: Pixels
    line_checksums: Pixels
    features: Pixels


def compute_fingerprint(image: Pixels) -> str:
    """Return the serialized `Fingerprint` of the gray levels `image`.

    The image index caches it, so raise that module's `VERSION` when the result changes.
    """
    levels = image.astype(np.float32, copy=False)
    if image.dtype.kind == "f":
        levels = np.nan_to_num(levels, posinf=0, neginf=0)
    fingerprint = Fingerprint(compute_frame_signs(levels), hash_border_lines(image), extract_features(levels))
    return ",".join(base64.b64encode(array.tobytes()).decode() for array in fingerprint)


def parse_fingerprint(text: str) -> Fingerprint:
    """Return the arrays that `compute_fingerprint` serialized as `text`."""
    signs, checksums, features = map(base64.b64decode, text.split(","))
    return Fingerprint(
        np.frombuffer(signs, np.uint8), np.frombuffer(checksums, "<u4"), np.frombuffer(features, FEATURE_DTYPE)
    )

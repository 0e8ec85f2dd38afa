"""Thumbnails for the `previews` table, from which reports draw their figures."""

from collections.abc import Iterator, Mapping

import cv2

from porelab.imaging.io.encoding import convert_to_uint8, encode_png
from porelab.imaging.types import Pixels

THUMBNAIL_SIZE_PX = 256


def create_thumbnail(levels: Pixels, max_size_px: int = THUMBNAIL_SIZE_PX) -> Pixels:
    """Return `levels` (a mask, floats from 0 to 1, or uint8) as uint8, with no side longer than `max_size_px`."""
    return downscale_to_fit(convert_to_uint8(levels), max_size_px)


def downscale_to_fit(levels: Pixels, max_size_px: int) -> Pixels:
    """Return `levels` area-averaged so that no side exceeds `max_size_px`, with its aspect ratio kept."""
    scale = min(1, max_size_px / max(levels.shape[:2]))
    width_and_height = [max(1, round(scale * length)) for length in levels.shape[1::-1]]
    return cv2.resize(levels, width_and_height, interpolation=cv2.INTER_AREA)


def select_gallery_images(scores: Mapping[str, float]) -> dict[str, str]:
    """Return the image name for each of the roles best, median and worst; nothing if `scores` is empty."""
    ranked_names = sorted(scores, key=lambda name: (-scores[name], name))
    if not ranked_names:
        return {}
    return {"best": ranked_names[0], "median": ranked_names[len(ranked_names) // 2], "worst": ranked_names[-1]}


def generate_preview_rows(
    image_name: str, views: Mapping[str, Pixels | None], role: str | None = None
) -> Iterator[dict[str, object]]:
    """Yield a row of the `previews` table, with a PNG thumbnail, for each of `views` that is not None."""
    for view, levels in views.items():
        if levels is not None:
            yield {"image": image_name, "view": view, "role": role, "png": encode_png(create_thumbnail(levels))}

"""The image index: every image and mask is validated before training, and its metadata is cached."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from porelab.core.checksums import read_cache_json, write_cache_json
from porelab.core.errors import InputError, join_truncated
from porelab.core.files import hash_file, hash_value
from porelab.imaging.datasets.duplicates import compute_fingerprint
from porelab.imaging.datasets.layouts.pairs import ImageMaskPair, read_file_version
from porelab.imaging.io.decoding import decode_image, format_file_error
from porelab.imaging.io.levels import find_native_range
from porelab.imaging.io.page_conversion import convert_to_gray, find_non_finite_pixels, is_deep_gray
from porelab.imaging.labels.values import ValueSummary, summarize_values, to_label_image

VERSION = 6
DECODING_THREAD_COUNT = 8


@dataclass(frozen=True)
class ImageRecord:
    """The cached metadata of one valid image and its mask."""

    digest: str
    """The digest of the image file, followed by that of the mask."""
    height: int
    width: int
    max_16_bit_level: int
    """The maximum level of a 16-bit image; 0 for an 8-bit one."""
    defect_pixel_count: int
    """0 in the index, because it depends on the other masks. `scan_dataset` sets it."""
    fingerprint: str
    mask_summary: ValueSummary = field(default_factory=ValueSummary)
    orientation: int = 1
    """The EXIF orientation of the image."""
    needs_level_range: bool = False
    """Whether the image's values are outside the native range of its sample type."""
    has_non_finite_pixels: bool = False

    @property
    def image_digest(self) -> str:
        return self.digest[:32]


def index_pairs(root: Path, pairs: Sequence[ImageMaskPair], cache_directory: Path | None) -> list[ImageRecord]:
    """Return a record for each of `pairs`, or raise one `InputError` that lists the invalid files.

    With a `cache_directory`, files whose size and timestamps are unchanged are not read again.
    """
    cache_path = cache_directory and cache_directory / "inspected" / f"{hash_value([str(root), VERSION])}.json"
    cached_rows = (read_cache_json(cache_path) if cache_path else None) or {}
    cache_keys = [_compute_cache_key(pair) for pair in pairs]
    uncached_pairs = {key: pair for key, pair in zip(cache_keys, pairs, strict=True) if key not in cached_rows}
    if uncached_pairs:
        with ThreadPoolExecutor(DECODING_THREAD_COUNT) as pool:
            results = dict(zip(uncached_pairs, pool.map(_try_index_pair, uncached_pairs.values()), strict=True))
        if error_messages := [result for result in results.values() if isinstance(result, str)]:
            raise InputError(join_truncated(error_messages, "\n", limit=20))
        cached_rows |= {
            key: _serialize_record(result) for key, result in results.items() if isinstance(result, ImageRecord)
        }
        if cache_path:
            with suppress(OSError):  # Another user's store may be read-only.
                write_cache_json(cache_path, cached_rows)
    return [_deserialize_record(cached_rows[key]) for key in cache_keys]


def _serialize_record(record: ImageRecord) -> list[Any]:
    """This order is the cache's file format: raise VERSION to change it."""
    return [
        record.digest,
        record.height,
        record.width,
        record.max_16_bit_level,
        record.mask_summary.to_json(),
        record.fingerprint,
        record.orientation,
        record.needs_level_range,
        record.has_non_finite_pixels,
    ]


def _deserialize_record(row: list[Any]) -> ImageRecord:
    return ImageRecord(
        digest=row[0],
        height=row[1],
        width=row[2],
        max_16_bit_level=row[3],
        defect_pixel_count=0,
        mask_summary=ValueSummary.from_json(row[4]),
        fingerprint=row[5],
        orientation=row[6],
        needs_level_range=row[7],
        has_non_finite_pixels=row[8],
    )


def _compute_cache_key(pair: ImageMaskPair) -> str:
    return hash_value([read_file_version(pair.image_path), pair.get_mask_version()])


def _try_index_pair(pair: ImageMaskPair) -> ImageRecord | str:
    """Return the record of `pair`, or an error message."""
    try:
        decoded = decode_image(pair.image_path)
        image, image_orientation = convert_to_gray(decoded), decoded.orientation
        mask = pair.read_labels(image.shape, image_orientation)
        labels = to_label_image(mask)
        mask_summary = summarize_values(labels, can_be_soft=pair.class_names is None)
    except InputError as error:
        return str(error)
    except Exception as error:  # One file must not hide the errors of the others.
        return format_file_error(error, pair.image_path, str(pair.image_path))
    height, width = image.shape
    mask_height, mask_width = labels.samples.shape[:2]
    if (mask_height, mask_width) != (height, width):
        rotation_note = " after its EXIF rotation is applied" if image_orientation != 1 else ""
        return (
            f"{mask.path} is {mask_width}x{mask_height} px, but its image is "
            f"{width}x{height}{rotation_note}. Save the mask at the image's size."
        )
    # Orientations above 4 swap the axes, so the mask of a non-square image fits in only one way.
    is_alignment_unique = height != width and image_orientation > 4
    if image_orientation != mask.orientation and not is_alignment_unique:
        return (
            f"{pair.image_path} has an EXIF rotation that its mask lacks, so their alignment is ambiguous. "
            "Save both upright, without the orientation tag."
        )
    return ImageRecord(
        digest=hash_file(pair.image_path) + pair.hash_mask() + decoded.sample_conversion + mask.sample_conversion,
        height=height,
        width=width,
        max_16_bit_level=max(1, int(image.max())) if image.itemsize > 1 else 0,
        defect_pixel_count=0,
        mask_summary=mask_summary,
        orientation=image_orientation,
        needs_level_range=is_deep_gray(decoded) and find_native_range(decoded.array) is None,
        has_non_finite_pixels=find_non_finite_pixels(decoded) is not None,
        fingerprint=compute_fingerprint(image),
    )

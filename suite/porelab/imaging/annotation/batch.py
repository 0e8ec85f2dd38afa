"""`porelab annotate`: conversion of a directory of images to a data set, with overlays and a review file."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from natsort import natsorted, ns

from porelab.core.errors import InputError
from porelab.core.files import hash_file, write_atomically
from porelab.core.output_directory import OutputDirectory
from porelab.core.settings import validate_settings
from porelab.core.specs.annotation import AnnotatorSettings
from porelab.imaging.annotation.pipeline import Annotation, annotate_image, draw_annotation_overlay
from porelab.imaging.datasets.image_index import DECODING_THREAD_COUNT
from porelab.imaging.datasets.layouts.pairs import find_files, find_image_files, format_relative_path, group_by_stem
from porelab.imaging.datasets.review import REVIEW_FILE_NAME, read_review_statuses, write_review_file
from porelab.imaging.io.bit_depth import rescale_to_8_bit
from porelab.imaging.io.calibration import PixelSize, describe_pixel_size_conflicts, resolve_pixel_size
from porelab.imaging.io.decoding import decode_image, format_file_error, read_page_headers, remove_image_suffix
from porelab.imaging.io.encoding import convert_to_uint8, encode_png
from porelab.imaging.io.levels import LevelRange
from porelab.imaging.io.page_conversion import convert_to_gray, find_non_finite_pixels
from porelab.imaging.io.stack_levels import estimate_shared_range
from porelab.imaging.io.unread_files import describe_unread_files
from porelab.imaging.simulation.registry import SIMULATED_MARKER_NAME, is_simulated
from porelab.imaging.types import Mask, Pixels

SETTINGS_FILE_NAME = "annotator.json"
ANNOTATE_MANIFEST_NAME = ".annotate-written"


@dataclass(frozen=True)
class AnnotationSummary:
    """The result of `annotate_files`. `images` and `pores` are counts."""

    images: int
    pores: int
    images_without_coupons: list[str]
    """These are rejected in the review file, because their empty masks are no evidence that they have no pores."""
    problems: list[str]
    """An error message for each file that failed."""
    warnings: list[str] = field(default_factory=list)
    """Messages about unread files and pixel sizes."""


def annotate_files(
    images: str | Path,
    out: str | Path,
    settings: Mapping[str, Any] | None = None,
    on_progress: Callable[[int, int], None] = lambda completed_count, total_count: None,
) -> AnnotationSummary:
    """Annotate the file or directory `images`, and write images/, masks/, overlays/ and review.csv to `out`.

    `settings` overrides fields of `AnnotatorSettings`, and `on_progress` gets the completed and total file counts.
    Without `pixel_size_um` in `settings`, each file's own pixel size applies if it has one.
    A second call keeps edited masks and the review. Raise `InputError` for invalid settings or paths.
    """
    annotator_settings = validate_settings(AnnotatorSettings, settings or {}, "--set")
    source_path, output_path = Path(images).resolve(), Path(out).resolve()
    warnings = []
    if source_path.is_dir():
        warnings = describe_unread_files(list(find_files(source_path)))
        source_directory, image_paths = source_path, natsorted(find_image_files(source_path), alg=ns.PATH)
    else:
        source_directory, image_paths = source_path.parent, [source_path]
    if not source_path.exists() or not image_paths:
        raise InputError(" ".join([f"There is no image at {source_path}.", *warnings]))
    _validate_output_path(output_path, source_path)
    for paths in group_by_stem(image_paths, source_directory).values():
        if len(paths) > 1:
            raise InputError(f"{paths[0]} and {paths[1]} would get the same mask. Rename one.")
    output_directory = OutputDirectory(
        output_path, [SETTINGS_FILE_NAME], ANNOTATE_MANIFEST_NAME, unverified_names=_list_existing_outputs(output_path)
    )
    output_directory.write_file(SETTINGS_FILE_NAME, annotator_settings.model_dump_json(indent=1))
    marker_path = output_path / SIMULATED_MARKER_NAME
    if is_simulated(source_path) and not marker_path.exists():
        write_atomically(marker_path, "These images are simulated. Keep this file with them.\n")

    level_range = estimate_shared_range([(path, 0) for path in image_paths])
    file_pixel_sizes: dict[Path, PixelSize | None] = dict.fromkeys(image_paths)

    def try_annotate_file(path: Path) -> dict[str, Any] | str:
        """Return the image's review row, or an error message."""
        try:
            file_pixel_sizes[path] = read_page_headers(path)[0].pixel_size
            pixel_size = resolve_pixel_size(file_pixel_sizes[path], annotator_settings.pixel_size_um)
            return _annotate_file(path, source_directory, output_directory, annotator_settings, pixel_size, level_range)
        except Exception as error:  # One failure must not discard the results of the other files.
            return format_file_error(error, path, str(path))

    results = []
    with ThreadPoolExecutor(DECODING_THREAD_COUNT) as pool:
        for result in pool.map(try_annotate_file, image_paths):
            results.append(result)
            on_progress(len(results), len(image_paths))
    rows = [result for result in results if isinstance(result, dict)]
    error_messages = [result for result in results if isinstance(result, str)]
    requires_coupons = annotator_settings.coupons_from != "whole-image"
    images_without_coupons = [row["image"] for row in rows if requires_coupons and not row["coupons"]]
    write_review_file(output_directory, rows, images_without_coupons)
    output_directory.finish_writing(delete_stale=False)
    warnings += describe_pixel_size_conflicts(
        {format_relative_path(path, source_directory): size for path, size in file_pixel_sizes.items()},
        annotator_settings.pixel_size_um,
    )
    pore_count = sum(row["pores"] for row in rows)
    return AnnotationSummary(len(rows), pore_count, images_without_coupons, error_messages, warnings)


def _validate_output_path(output_path: Path, source_path: Path) -> None:
    if output_path.is_relative_to(source_path):
        raise InputError(f"--out {output_path} is inside the image directory. Choose a directory outside it.")
    has_annotations = any((output_path / name).exists() for name in ("masks", "overlays", REVIEW_FILE_NAME))
    if has_annotations and not (output_path / SETTINGS_FILE_NAME).exists():
        raise InputError(f"{output_path} contains masks that the annotator did not make. Choose another --out.")
    read_review_statuses(output_path)  # An invalid review file is reported before any file is written.


def _list_existing_outputs(output_path: Path) -> list[str]:
    if not (output_path / SETTINGS_FILE_NAME).exists():
        return []
    paths = [path for name in ("images", "masks", "overlays") for path in (output_path / name).rglob("*.png")]
    return [SETTINGS_FILE_NAME, *(format_relative_path(path, output_path) for path in paths)]


def _annotate_file(
    path: Path,
    source_directory: Path,
    output_directory: OutputDirectory,
    settings: AnnotatorSettings,
    pixel_size: PixelSize,
    level_range: LevelRange | None,
) -> dict[str, Any]:
    decoded = decode_image(path)
    levels = convert_to_gray(decoded, None if decoded.array.dtype == np.uint16 else level_range)
    image = rescale_to_8_bit(levels)
    name = format_relative_path(path, source_directory)
    png_name = f"{remove_image_suffix(name)}.png"
    copy_path = output_directory.directory / "images" / name
    files: dict[str, bytes] = {}
    if decoded.orientation != 1 or path.suffix.lower() == ".nhdr":
        # The image is saved upright, like its mask. A detached NRRD header has no pixels to copy.
        name = png_name
        files[f"images/{name}"] = encode_png(levels)
    elif not copy_path.exists():
        files[f"images/{name}"] = path.read_bytes()
    elif hash_file(copy_path) != hash_file(path):
        raise InputError(f"{copy_path} is another image of the same name as {path}. Rename one.")
    annotation, overlay = _annotate_at_pixel_size(image, find_non_finite_pixels(decoded), settings, pixel_size)
    files[f"masks/{png_name}"] = encode_png(convert_to_uint8(annotation.mask))
    files[f"overlays/{png_name}"] = encode_png(overlay)
    output_directory.write_files(files)
    return {
        "image": name,
        "coupons": len(annotation.coupons),
        "pores": annotation.pore_count,
        "pore_pixels": int(annotation.mask.sum()),
    }


def _annotate_at_pixel_size(
    image: Pixels, is_outside: Mask | None, settings: AnnotatorSettings, pixel_size: PixelSize
) -> tuple[Annotation, Pixels]:
    """Return the annotation, whose mask has the shape of `image`, and its overlay, which has square pixels."""
    height, width = image.shape
    if pixel_size.is_known:
        overrides = {"pixel_size_um": min(pixel_size.width_um, pixel_size.height_um)}
        settings = validate_settings(
            AnnotatorSettings, settings.model_dump() | overrides, f"{pixel_size.source} metadata"
        )
    if is_outside is not None and not is_outside.all():
        # A black region would have a dark rim after adaptive thresholding, which would be marked as a pore.
        image = np.where(is_outside, np.uint8(np.median(image[~is_outside])), image)
    # Coupon detection needs square pixels, so the coarser axis is upsampled.
    square_size = (round(width * max(1, 1 / pixel_size.aspect_ratio)), round(height * max(1, pixel_size.aspect_ratio)))
    square_image = cv2.resize(image, square_size, interpolation=cv2.INTER_LINEAR)
    annotation = annotate_image(square_image, settings)
    coverage = cv2.resize(convert_to_uint8(annotation.mask), (width, height), interpolation=cv2.INTER_AREA)
    mask = coverage > 127 if is_outside is None else (coverage > 127) & ~is_outside
    return replace(annotation, mask=mask), draw_annotation_overlay(square_image, annotation)

"""Classification of detected pores with a trained classifier."""

from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np

from porelab.core.errors import InputError, RunError
from porelab.core.specs.poretypes import CLASSES, PoreTypeSpec
from porelab.core.storage.store import Store, load_finished_run
from porelab.imaging.analysis.pore_detection import Section
from porelab.imaging.analysis.specimen_mask import METAL_LEVEL
from porelab.imaging.io.calibration import PixelSize
from porelab.imaging.types import Pixels
from porelab.poretypes.classifier import TILE_SIZE_PX, build_classifier

MARGIN_PX = 96
MAX_SCALE_FACTOR = 8


def load_pore_classifier(
    model: str | Path, store: str | Path | Store, pixel_size_um: float | None
) -> tuple[Callable[[Section, PixelSize], Pixels], str]:
    """Return a function from a section and its pixel size to each pore's class, and a description of the run `model`.

    A pore gets the type with the highest total probability over its pixels. Sections are rescaled to the training
    pixel size. Raise `InputError` if the weights cannot be loaded, or if the factor exceeds `MAX_SCALE_FACTOR`: at once
    for `pixel_size_um`, if that is given, and otherwise from the returned function.
    """
    run, run_directory = load_finished_run(model, store, ("poretype",))
    assert isinstance(run.spec, PoreTypeSpec) and run.spec.pixel_size_um and run.data
    training_pixel_size_um = run.spec.pixel_size_um

    def compute_scale_factor(length_um: float) -> float:
        scale_factor = length_um / training_pixel_size_um
        if not 1 / MAX_SCALE_FACTOR <= scale_factor <= MAX_SCALE_FACTOR:
            raise InputError(
                f"Run {run.id} was trained at {training_pixel_size_um:g} µm per pixel, which differs from the pixel "
                f"size of {length_um:g} µm by more than {MAX_SCALE_FACTOR} times. Train a classifier at a similar "
                "pixel size, or use the rule."
            )
        return scale_factor

    if pixel_size_um is not None:
        compute_scale_factor(pixel_size_um)
    classifier = build_classifier(run.spec)
    try:
        classifier.load_weights(run_directory)
    except RunError as error:
        raise InputError(str(error)) from None

    def classify_pores(section: Section, pixel_size: PixelSize) -> Pixels:
        scale_factors = [compute_scale_factor(length_um) for length_um in (pixel_size.height_um, pixel_size.width_um)]
        tile_size_px = round(min(TILE_SIZE_PX / max(scale_factors), 2 * TILE_SIZE_PX))
        margin_px = round(MARGIN_PX / min(scale_factors))
        interpolation = cv2.INTER_AREA if max(scale_factors) < 1 else cv2.INTER_LINEAR
        pores = section.pores
        image = np.where(section.compute_specimen_mask(), section.normalized, np.uint8(METAL_LEVEL))
        probability_sums = np.zeros((len(CLASSES) - 1, pores.count + 1))
        pore_labels = np.arange(1, pores.count + 1, dtype=np.int32)
        for top in range(0, len(image), tile_size_px):
            strip_labels = pores.rasterize_values(pore_labels, slice(top, top + tile_size_px))
            for left in range(0, image.shape[1], tile_size_px):
                tile_labels = strip_labels[:, left : left + tile_size_px]
                if not tile_labels.any():
                    continue
                crop_top, crop_left = max(0, top - margin_px), max(0, left - margin_px)
                crop = image[crop_top : top + tile_size_px + margin_px, crop_left : left + tile_size_px + margin_px]
                scaled_shape = np.ceil(np.multiply(scale_factors, crop.shape)).astype(int)
                scaled_crop = cv2.resize(crop, scaled_shape[::-1].tolist(), interpolation=interpolation)
                probabilities = classifier.predict_probabilities(scaled_crop)
                rows, columns = np.nonzero(tile_labels)
                crop_rows, crop_columns = rows + top - crop_top, columns + left - crop_left
                pixel_centers = np.stack([crop_rows, crop_columns], 1) + 0.5
                scaled_centers = pixel_centers * scaled_shape / crop.shape
                scaled_rows, scaled_columns = scaled_centers.astype(int).T
                for class_sums, probability in zip(probability_sums, probabilities[1:], strict=True):
                    pixel_probabilities = probability[scaled_rows, scaled_columns]
                    class_sums += np.bincount(tile_labels[rows, columns], pixel_probabilities, len(class_sums))
        # Ties go to the last class, process pores: a pore predicted as all background is too small for the classifier.
        reversed_indices = probability_sums[::-1, 1:].argmax(axis=0)
        return np.asarray(len(CLASSES) - 1 - reversed_indices, np.uint8)

    description = f"{run.method} {run.id}"
    if run.data.origin == "simulated":
        description += " (trained on simulated sections)"
    return classify_pores, description

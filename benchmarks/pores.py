"""Benchmark of pore measurement against `regionprops_table`, and of the forest against scikit-image and scikit-learn.

Each implementation uses one thread.
"""

import argparse
import tempfile
from pathlib import Path

import cv2
import numpy as np
from scipy import ndimage
from skimage import feature, filters, measure
from skimage.filters import rank
from timing import measure_interleaved, print_speedups

from porelab import expand_job
from porelab.core.context import RunContext
from porelab.core.storage.store import Store
from porelab.imaging.analysis import morphometry
from porelab.imaging.analysis.regions import find_regions
from porelab.poretypes.features import SCALES_PX
from porelab.poretypes.forest import ForestClassifier
from porelab.poretypes.labels import iter_labeled_sections

PROPERTIES = ["area", "centroid", "equivalent_diameter_area", "axis_major_length", "axis_minor_length"]
PROPERTIES += ["orientation", "perimeter", "solidity", "feret_diameter_max"]


def draw_ellipse_mask(pore_count: int) -> np.ndarray:
    """Return a boolean mask with `pore_count` random, disjoint ellipses on a square grid."""
    rng, grid_size = np.random.default_rng(pore_count), int(np.ceil(np.sqrt(pore_count)))
    mask = np.zeros((24 * grid_size, 24 * grid_size), np.uint8)
    for index in range(pore_count):
        center = [12 + 24 * grid_index for grid_index in divmod(index, grid_size)]
        cv2.ellipse(mask, center, rng.integers(2, 10, 2).tolist(), rng.uniform(0, 180), 0, 360, 1, cv2.FILLED)
    return mask > 0


def benchmark_measurement(pore_count: int) -> None:
    """Print the time to label and measure `pore_count` pores with scikit-image and with porelab."""
    mask = draw_ellipse_mask(pore_count)
    implementations = {
        "regionprops_table": lambda: measure.regionprops_table(measure.label(mask), properties=PROPERTIES),
        "porelab": lambda: morphometry.measure_regions(find_regions(mask)),
    }
    print_speedups(
        f"{pore_count:,} pores",
        measure_interleaved(implementations, 9 if pore_count < 5000 else 1, should_warm_up=pore_count < 5000),
    )


def compute_baseline_features(image: np.ndarray) -> np.ndarray:
    """Return the forest's features of an 8-bit `image`, one row per pixel, using scikit-image's fast rank median."""
    gray = image.astype(np.float32)
    planes = [gray]
    for scale in SCALES_PX:
        smoothed = filters.gaussian(gray, scale / 6, mode="mirror", preserve_range=True, truncate=2.9)
        variance = ndimage.uniform_filter(gray**2, scale) - ndimage.uniform_filter(gray, scale) ** 2
        planes += [smoothed, rank.median(image, np.ones((scale, scale), bool)), variance]
        planes.append(255 * feature.canny(smoothed, 0, 300 / scale, 600 / scale))
        planes += [
            2**0.5 * edge_filter(smoothed)
            for edge_filter in (filters.roberts, filters.sobel, filters.scharr, filters.prewitt)
        ]
    return np.stack(planes, axis=-1, dtype=np.float32).reshape(image.size, -1)


def benchmark_forest(directory: Path) -> None:
    """Fit the default forest in `directory`, and print the prediction time and agreement of both implementations."""
    (directory / "job.toml").write_text('[[runs]]\nkind = "poretype"')
    store = Store(directory)
    (run,) = expand_job(directory / "job.toml", store).runs
    context, classifier = RunContext(store, store.get_run_directory(run.id)), ForestClassifier(run.spec)
    classifier.fit_or_load(list(iter_labeled_sections(run, context, "train")), context)
    image, predictions = next(iter_labeled_sections(run, context, "test")).image, {}
    implementations = {
        "scikit-image and scikit-learn": lambda: predictions.update(
            baseline=classifier.estimator.predict(compute_baseline_features(image))
        ),
        "porelab": lambda: predictions.update(porelab=classifier.predict_probabilities(image).argmax(axis=0).ravel()),
    }
    print_speedups(
        f"Features and 100 trees, {image.size:,} pixels", measure_interleaved(implementations, 3, should_warm_up=False)
    )
    print(f"The predictions agree on {(predictions['baseline'] == predictions['porelab']).mean():.3%} of the pixels.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pores", type=int, nargs="*", default=[100, 100_000])
    cv2.setNumThreads(1)
    for pore_count in parser.parse_args().pores:
        benchmark_measurement(pore_count)
    with tempfile.TemporaryDirectory() as temporary_directory:
        benchmark_forest(Path(temporary_directory))

"""Segmentation metrics, computed from the counts in the `images` and `calibration` tables."""

from functools import partial

import numpy as np
import pandas as pd

from porelab.report.data.results import Results, memoize_result
from porelab.report.data.scores import GROUP_COLUMNS, PIXEL_METRICS, Scores, compute_binned_auroc, divide_or_nan
from porelab.report.data.statistics import Array

COUNT_COLUMNS = ["tp", "fp", "fn", "tn"]


@memoize_result
def compute_pixel_scores(results: Results) -> Scores:
    """Return the `PIXEL_METRICS` of the runs in `results`, pooled over test images."""
    return Scores(None, results.test_images[GROUP_COLUMNS + COUNT_COLUMNS], PIXEL_METRICS)


@memoize_result
def compute_detection_scores(results: Results) -> Scores:
    """Return the object precision and recall of the runs in `results`, and their false alarms on clean images."""
    images = results.test_images
    is_clean = ~images["image_label"].astype(bool)
    return _build_ratio_scores(
        images,
        object_precision=(100 * images["predicted_objects_right"], images["predicted_objects"]),
        object_recall=(100 * images["true_objects_found"], images["true_objects"]),
        clean_images_alarmed=(100 * (is_clean & (images["fp"] > 0)), is_clean),
        false_objects=(is_clean * images["predicted_objects"], is_clean),
    )


@memoize_result
def compute_auxiliary_task_scores(results: Results) -> Scores:
    """Return the metrics of the classification and denoising heads, for the runs in `results` that have them."""
    images = results.test_images
    labels, has_score = images["image_label"].astype(bool), images["image_score"].notna()
    is_correct = has_score & ((images["image_score"] >= 0.5) == labels)
    bins = images[has_score].assign(events=labels, pixels=1).rename(columns={"image_score": "low"})
    return _build_ratio_scores(
        images,
        compute_binned_auroc(bins).to_frame("image_auroc"),
        image_accuracy=(100 * is_correct, has_score),
        **{name: (images[name], images[name].notna()) for name in ("psnr_db", "ssim")},
    )


@memoize_result
def compute_calibration_scores(results: Results) -> Scores:
    """Return the Brier score, ECE and uncertainty AUROC of the runs in `results`; the last two also on defects only."""
    images, bins, columns = results.test_images, results.load_table("calibration"), {}
    for region, suffix in (("all", ""), ("defects", "_defects")):
        region_bins = bins[bins["region"] == region]
        probability_bins = region_bins[region_bins["quantity"] == "probability"]
        errors = abs(probability_bins["value_sum"] - probability_bins["events"])
        sums = probability_bins.assign(error=errors).groupby("run_id")[["error", "pixels"]].sum()
        columns[f"ece{suffix}"] = sums["error"] / sums["pixels"]
        columns[f"auroc{suffix}"] = compute_binned_auroc(region_bins[region_bins["quantity"] == "uncertainty"])
    pixel_counts = images[COUNT_COLUMNS].sum(axis=1)
    return _build_ratio_scores(images, pd.DataFrame(columns), brier=(images["brier_sum"], pixel_counts))


def _build_ratio_scores(
    images: pd.DataFrame, run_values: pd.DataFrame | None = None, **fractions: tuple[pd.Series, pd.Series]
) -> Scores:
    """Return scores with a metric for each of `fractions`: a numerator and a denominator per row of `images`."""
    counts = {f"{name}{index}": fraction[index] for name, fraction in fractions.items() for index in (0, 1)}
    ratio_metrics = {name: partial(_divide_count_pair, index) for index, name in enumerate(fractions)}
    return Scores(run_values, images[GROUP_COLUMNS].assign(**counts), ratio_metrics)


def _divide_count_pair(pair_index: int, *counts: Array) -> Array:
    return np.asarray(divide_or_nan(counts[2 * pair_index], counts[2 * pair_index + 1]))

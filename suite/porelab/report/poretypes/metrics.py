"""Metrics of pore-type classifiers, computed from the `confusion` and `calibration` tables."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from porelab.core.specs.poretypes import CLASSES
from porelab.report.data.results import Results
from porelab.report.data.scores import (
    GROUP_COLUMNS,
    PIXEL_METRICS,
    RatioMetric,
    Scores,
    compute_binned_auroc,
    divide_or_nan,
)
from porelab.report.data.statistics import Array

CLASS_COUNT = len(CLASSES)


def _average_over_classes(metric: str, classes: slice, *counts: Array) -> Any:
    """Return the mean of `metric` over those `classes` that occur in the flattened confusion matrix `counts`.

    A class that is never predicted has a precision of 0.
    """
    matrix = np.reshape(counts, (CLASS_COUNT, CLASS_COUNT, *np.shape(counts[0])))
    true_positives = np.einsum("ii...->i...", matrix)
    true_counts, predicted_counts = matrix.sum(axis=1), matrix.sum(axis=0)
    false_positives, false_negatives = predicted_counts - true_positives, true_counts - true_positives
    values = np.nan_to_num(PIXEL_METRICS[metric](true_positives, false_positives, false_negatives, 0))
    is_present = true_counts > 0
    return divide_or_nan((values * is_present)[classes].sum(axis=0), is_present[classes].sum(axis=0))


PORE_TYPE_METRICS: dict[str, RatioMetric] = {
    **{
        f"recall_{class_name}": partial(_average_over_classes, "recall", slice(index, index + 1))
        for index, class_name in enumerate(CLASSES)
    },
    **{
        f"macro_{metric}": partial(_average_over_classes, metric, slice(1, None))
        for metric in ("recall", "precision", "f1", "iou")
    },
    "macro_recall_with_background": partial(_average_over_classes, "recall", slice(None)),
}


def compute_pore_type_scores(
    results: Results, count_column: str = "pixels", split: str = "test", reference: str | None = None
) -> Scores:
    """Return the `PORE_TYPE_METRICS` of the runs in `results` on `split`, from `count_column` of `confusion`.

    `reference` selects the labels to compare with. By default, those are the labels that each run was trained on.
    """
    cache_key = count_column, split, reference
    if cache_key not in results.cache:
        rows = results.load_table("confusion")
        configs = results.list_configs("poretype")
        training_labels = {run_id: config.settings["labels"] for config in configs for run_id in config.run_ids}
        has_reference = rows["reference"] == (reference or rows["run_id"].map(training_labels))
        rows = rows[(rows["split"] == split) & has_reference]
        cell_indices = CLASS_COUNT * rows["true_class"] + rows["predicted_class"]
        one_hot_cells = np.eye(CLASS_COUNT**2, dtype=np.int64)[cell_indices]
        cell_counts = one_hot_cells * rows[[count_column]].to_numpy()
        counts = pd.concat([rows[GROUP_COLUMNS], pd.DataFrame(cell_counts, rows.index)], axis=1)
        run_values = _compute_macro_auc(results) if cache_key == ("pixels", "test", None) else None
        results.cache[cache_key] = Scores(run_values, counts, PORE_TYPE_METRICS)
    scores: Scores = results.cache[cache_key]
    return scores


def _compute_macro_auc(results: Results) -> pd.DataFrame:
    bins = results.load_table("calibration")
    auc_by_class = {name: 100 * compute_binned_auroc(bins[bins["quantity"] == name]) for name in CLASSES}
    return pd.DataFrame(auc_by_class).mean(axis=1).to_frame("macro_auc")

"""Metrics computed from probabilities by way of the stored counts, compared with scikit-learn and scikit-image."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from skimage import metrics as image_metrics
from sklearn import metrics
from sklearn.calibration import calibration_curve

from porelab.imaging.evaluation.metrics import (
    CalibrationHistograms,
    compute_confusion_counts,
    compute_restoration_scores,
)
from porelab.report.poretypes.metrics import PORE_TYPE_METRICS
from porelab.report.segmentation.metrics import (
    compute_auxiliary_task_scores,
    compute_calibration_scores,
    compute_detection_scores,
    compute_pixel_scores,
)

RNG = np.random.default_rng(0)
PROBABILITY = RNG.random((5, 40, 50), np.float32) ** 3
GROUND_TRUTH = RNG.random(PROBABILITY.shape) < PROBABILITY * np.linspace(0, 1, 5)[:, None, None]


def make_image_rows(probabilities, masks):
    counts = [
        compute_confusion_counts(probability, mask, 0.5) | {"image_label": mask.any()}
        for probability, mask in zip(probabilities, masks, strict=True)
    ]
    return pd.DataFrame(counts).assign(run_id="r")


def compute_run_scores(compute_scores, images, bins=None):
    results = SimpleNamespace(cache={}, test_images=images.assign(group=images.index % 3), load_table=lambda _: bins)
    return compute_scores(results).by_run.loc["r"]


def test_pore_type_metrics_match_scikit_learn():
    ground_truth, predicted = RNG.integers(4, size=(2, 3, 200))
    predicted = np.where(RNG.random(ground_truth.shape) < 0.5, ground_truth, predicted)
    counts = metrics.confusion_matrix(ground_truth.ravel(), predicted.ravel()).ravel()
    for name, score in (("recall", "recall"), ("precision", "precision"), ("f1", "f1"), ("iou", "jaccard")):
        expected = getattr(metrics, f"{score}_score")(
            ground_truth.ravel(), predicted.ravel(), labels=[1, 2, 3], average="macro"
        )
        assert PORE_TYPE_METRICS[f"macro_{name}"](*counts) == pytest.approx(100 * expected)
    counts[8:12] = 0
    assert np.isnan(PORE_TYPE_METRICS["recall_keyhole"](*counts)) and PORE_TYPE_METRICS["macro_recall"](*counts) > 50


def test_pooled_pixel_metrics_match_scikit_learn():
    references = {
        "accuracy": metrics.accuracy_score,
        "precision": metrics.precision_score,
        "recall": metrics.recall_score,
        "f1": metrics.f1_score,
        "iou": metrics.jaccard_score,
    }
    expected = {
        name: 100 * score(GROUND_TRUTH.ravel(), PROBABILITY.ravel() >= 0.5) for name, score in references.items()
    }
    assert compute_run_scores(
        compute_pixel_scores, make_image_rows(PROBABILITY, GROUND_TRUTH)
    ).to_dict() == pytest.approx(expected)


def test_metric_with_zero_denominator_is_nan():
    scores = compute_run_scores(
        compute_pixel_scores, make_image_rows(np.zeros((1, 4, 4), np.float32), np.zeros((1, 4, 4), bool))
    )
    assert scores["accuracy"] == 100 and scores.drop("accuracy").isna().all()


def test_calibration_metrics_match_scikit_learn_on_all_pixels_and_on_defects():
    uncertainty = PROBABILITY * (1 - PROBABILITY) * RNG.random(PROBABILITY.shape, np.float32)
    calibration = CalibrationHistograms()
    for arrays in zip(PROBABILITY, uncertainty, GROUND_TRUTH, strict=True):
        calibration.add_prediction(*arrays, 0.5)
    scores = compute_run_scores(
        compute_calibration_scores,
        make_image_rows(PROBABILITY, GROUND_TRUTH),
        pd.DataFrame(calibration.generate_rows()).assign(run_id="r"),
    )
    assert scores["brier"] == pytest.approx(metrics.brier_score_loss(GROUND_TRUTH.ravel(), PROBABILITY.ravel()))
    predicted = PROBABILITY >= 0.5
    for suffix, region in (("", np.ones_like(GROUND_TRUTH)), ("_defects", GROUND_TRUTH | predicted)):
        positive_fraction, mean_probability = calibration_curve(
            GROUND_TRUTH[region], PROBABILITY[region], n_bins=10, strategy="uniform"
        )
        bin_counts = np.histogram(PROBABILITY[region], np.linspace(0, 1, 11))[0]
        assert scores[f"ece{suffix}"] == pytest.approx(
            np.average(abs(positive_fraction - mean_probability), weights=bin_counts), abs=1e-5
        )
        assert scores[f"auroc{suffix}"] == pytest.approx(
            metrics.roc_auc_score((predicted != GROUND_TRUTH)[region], uncertainty[region]), abs=0.003
        )


def test_image_classification_metrics_match_scikit_learn():
    images = pd.DataFrame({"image_label": RNG.random(60) < 0.6, "psnr_db": np.nan, "ssim": np.nan, "run_id": "r"})
    images["image_score"] = (0.3 * images["image_label"] + 0.7 * RNG.random(60)).round(1)
    scores = compute_run_scores(compute_auxiliary_task_scores, images)
    assert scores["image_auroc"] == pytest.approx(metrics.roc_auc_score(images["image_label"], images["image_score"]))
    assert scores["image_accuracy"] == pytest.approx(
        100 * metrics.accuracy_score(images["image_label"], images["image_score"] >= 0.5)
    )


def test_psnr_and_ssim_match_scikit_image():
    clean = PROBABILITY[0].astype(float)
    noisy = (clean + RNG.normal(0, 0.1, clean.shape)).clip(0, 1)
    ssim = image_metrics.structural_similarity(
        noisy, clean, data_range=1, gaussian_weights=True, use_sample_covariance=False
    )
    expected = {"psnr_db": image_metrics.peak_signal_noise_ratio(clean, noisy, data_range=1), "ssim": ssim}
    assert compute_restoration_scores(noisy, clean) == pytest.approx(expected)


def test_detection_metrics_count_synthetic_objects_and_false_alarms():
    ground_truth, predicted = np.zeros((3, 20, 20), bool), np.zeros((3, 20, 20), np.float32)
    ground_truth[0, 2:5, 2:5] = ground_truth[0, 10:12, 10:12] = ground_truth[0, 17, 17] = True
    predicted[0, 4:7, 4:7] = predicted[1, 1, 1] = predicted[1, 9, 9] = predicted[1, 10, 10] = predicted[1, 15, 2] = 1
    expected = {
        "object_precision": 25,
        "object_recall": 100 / 3,
        "clean_images_alarmed": 50,
        "false_objects": 1.5,
    }
    assert compute_run_scores(
        compute_detection_scores, make_image_rows(predicted, ground_truth)
    ).to_dict() == pytest.approx(expected)

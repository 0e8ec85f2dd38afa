"""Confidence intervals and tests, on simulated studies with known parameters."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from porelab.report.data.scores import PIXEL_METRICS, Scores
from porelab.report.data.statistics import (
    SeedSample,
    apply_holm_correction,
    compute_bootstrap_interval,
    compute_interquartile_mean,
    estimate_difference,
    estimate_mean,
    find_best_sample,
)
from porelab.report.formatting.table import format_interval
from porelab.report.process.metrics import find_convergence_episode


def make_f1_sample(recall, sizes):
    """Return F1 for `recall` of shape (seeds, images). With equal false positives and negatives, F1 equals recall."""
    seed_count, image_count = recall.shape
    true_positives, errors = (recall * sizes).ravel(), ((1 - recall) * sizes).ravel()
    run_ids = list(map(str, range(seed_count)))
    counts = pd.DataFrame({"run_id": np.repeat(run_ids, image_count), "group": np.tile(range(image_count), seed_count)})
    scores = Scores(None, counts.assign(tp=true_positives, fp=errors, fn=errors, tn=0), {"f1": PIXEL_METRICS["f1"]})
    return scores.get_sample(SimpleNamespace(id="a", run_ids=run_ids, seeds=range(seed_count), is_seeded=True), "f1")


def test_bootstrap_interval_has_nominal_coverage():
    rng = np.random.default_rng(0)
    estimates = [
        compute_bootstrap_interval(make_f1_sample(rng.normal(0.8, 0.05, (1, 43)), rng.uniform(50, 500, 43)))
        for _ in range(1000)
    ]
    assert 0.92 <= np.mean([estimate.low <= 80 <= estimate.high for estimate in estimates]) <= 0.98


@pytest.mark.parametrize(
    ("seed_std", "shared_std", "image_std"), [(0.02, 0, 0.002), (0.001, 0, 0.04), (0.01, 0, 0.03), (0.005, 0.03, 0.01)]
)
def test_mean_and_difference_intervals_have_nominal_coverage_with_three_seeds(seed_std, shared_std, image_std):
    rng, coverage_flags = np.random.default_rng(1), []
    for _ in range(250):
        shared_noise, sizes = rng.normal(0, 0.05, 40) + rng.normal(0, shared_std, (3, 1)), rng.uniform(50, 500, 40)
        pair = [
            make_f1_sample(mean + shared_noise + rng.normal(0, image_std, 40) + rng.normal(0, seed_std, (3, 1)), sizes)
            for mean in (0.72, 0.70)
        ]
        difference, single = estimate_difference(*pair), estimate_mean(pair[0])
        coverage_flags.append([difference.low <= 2 <= difference.high, single.low <= 72 <= single.high])
        assert (difference.p_value < 0.05) == (difference.low > 0 or difference.high < 0)
    assert all(0.9 <= coverage <= 0.995 for coverage in np.mean(coverage_flags, axis=0))


def test_one_seed_or_one_test_image_gives_no_interval():
    rng = np.random.default_rng(0)
    for shape in [(1, 5), (3, 1)]:
        first, second = (make_f1_sample(rng.random(shape), np.ones(shape[1])) for _ in range(2))
        assert np.isnan(estimate_difference(first, second).p_value) and np.isnan(estimate_mean(first).low)


@pytest.mark.parametrize("recall", [0, 0.3, 1 / 3, 0.77, 1])
def test_zero_variance_gives_no_p_value_and_no_interval(recall):
    constant, other = (make_f1_sample(np.full((3, 7), value), np.arange(1.0, 8)) for value in (recall, 0.6))
    for result in (
        estimate_mean(constant, null_value=50),
        estimate_difference(constant, other),
        compute_bootstrap_interval(constant),
    ):
        assert np.isfinite(result.mean) and np.isnan([result.p_value, result.low, result.high]).all()
    assert np.isnan(compute_interquartile_mean(np.array([-1, recall, recall, recall, 2]))[1:]).all()


def test_narrow_interval_is_not_rounded_to_zero_width():
    assert format_interval(0.97211, 0.97234, ".3f") == "[0.9721, 0.9723]"
    assert format_interval(1.234, 5.678) == "[1.23, 5.68]"


def test_find_best_sample_controls_false_positives_and_detects_a_true_best():
    rng = np.random.default_rng(0)

    def find_significant_best(means):
        best_index, p_value = find_best_sample(
            [SeedSample(rng.normal(mean, 1, 5), tuple(range(5))) for mean in means], higher_is_better=True
        )
        return best_index if p_value < 0.05 else None

    assert np.mean([find_significant_best([0] * 6) is not None for _ in range(1000)]) < 0.05
    assert np.mean([find_significant_best([0, 0, 5, 0]) == 2 for _ in range(200)]) > 0.9


def test_holm_correction_adjusts_p_values_and_preserves_nan():
    assert apply_holm_correction([0.01, np.nan, 0.04, 0.03, 0.005]) == pytest.approx(
        [0.03, np.nan, 0.06, 0.06, 0.02], nan_ok=True
    )


@pytest.mark.parametrize("seed_count", [5, 10])
def test_interquartile_mean_matches_scipy_and_has_nominal_coverage(seed_count):
    values = np.random.default_rng(0).normal(3, 1, (seed_count, 4000))
    mean, low, high = compute_interquartile_mean(values)
    assert mean == pytest.approx(stats.trim_mean(values, 0.25))
    assert 0.92 <= np.mean((low <= 3) & (high >= 3)) <= 0.97


@pytest.mark.parametrize(
    ("seeds", "t_test"), [((0, 1, 2), stats.ttest_rel), ((0, 1, 3), partial(stats.ttest_ind, equal_var=False))]
)
def test_difference_uses_paired_t_test_for_equal_seeds_and_welch_otherwise(seeds, t_test):
    first, second = np.array([1.0, 2, 4]), np.array([0.5, 0.6, 0.9])
    expected, actual = (
        t_test(first, second),
        estimate_difference(SeedSample(first, (0, 1, 2)), SeedSample(second, seeds)),
    )
    assert (actual.p_value, actual.low, actual.high) == pytest.approx(
        (expected.pvalue, *expected.confidence_interval())
    )


def test_convergence_episode_is_found_for_a_plateau_and_nan_for_a_rising_curve():
    assert find_convergence_episode(np.array([0.0] * 50 + [1.0] * 150)) == 79
    assert np.isnan(find_convergence_episode(np.array(np.linspace(0, 1, 200))))

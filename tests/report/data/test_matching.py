"""Matching of configurations for comparisons, and the selection of bold cells."""

import pytest

from porelab.report import pivot, tables
from tests.helpers import write_spots_dataset
from tests.report.synthetic_stores import get_claim_rows, write_store

SEGMENT = {"kind": "segment"}


def score_by_method(run):
    return 0.9 if run.method == "usamnet" else 0.7


def test_models_trained_under_the_default_recipe_are_compared_on_a_users_directory(tmp_path):
    write_spots_dataset(tmp_path / "spots", 130)
    (tmp_path / "network.py").write_text("class Network: ...\n")
    models = ["usamnet", "usamnet-no-multitask", "unet", "se-unet", "resnet50-unet", "network.py:Network"]
    report_tables = tables(write_store(tmp_path, score_by_method, SEGMENT | {"data": "spots", "grid.model": models}))
    differences = report_tables["differences"].numbers
    assert set(differences["method"]) == {*models[1:-1], "Network"}
    assert list(differences["f1_difference"]) == pytest.approx([-20] * 5, abs=1.5)
    for name in ("ablation", "baselines", "attention-baselines"):
        table = report_tables[name]
        assert {table.text["Method"][row] for row, _ in table.bold} == {"U-SAMNet"}
    assert list(get_claim_rows(report_tables, "Multi-task helps")["verdict"]) == ["supported"]
    assert "unmatched" not in report_tables


@pytest.mark.parametrize(
    ("overrides", "expected_reason"),
    [
        ({"epochs": 40}, "epochs = 50 instead of 40"),
        ({"width": 48}, "width = 64 instead of 48"),
        ({"learning_rate": 0.0016}, "learning_rate = 0.001 instead of 0.0016"),
        ({"classification_weight": 0.5}, "classification_weight = unset instead of 0.5"),
    ],
)
def test_setting_that_prevents_a_comparison_is_reported(tmp_path, overrides, expected_reason):
    store = write_store(tmp_path, score_by_method, SEGMENT, SEGMENT | {"model": "usamnet-no-uga"} | overrides)
    report_tables = tables(store)
    (claim,) = get_claim_rows(report_tables, "UGA helps").itertuples()
    assert claim.verdict == "not tested" and expected_reason in claim.reason
    assert list(report_tables["unmatched"].text["Reason"]) == [claim.reason]
    assert "differences" not in report_tables


@pytest.mark.parametrize(
    ("blocks", "expected_reason"),
    [
        ([SEGMENT, SEGMENT | {"extra": "repeated", "epochs": 40}], "epochs = 50 instead of 40"),
        ([SEGMENT, SEGMENT | {"recipe": "tuned", "width": 48}], "width = 64 instead of 48"),
        ([{"kind": "agent", "agent": "attention-sac"}, {"kind": "agent", "discount": 0.9}], "0.99 instead of 0.9"),
        (
            [{"kind": "poretype"}, {"kind": "poretype", "model": "window-cnn", "train_images": 6}],
            "train_images = 10 instead of 6",
        ),
    ],
)
def test_unmatched_configuration_is_reported_in_every_kind_of_comparison(tmp_path, blocks, expected_reason):
    (reason,) = tables(write_store(tmp_path, score_by_method, *blocks))["unmatched"].text["Reason"]
    assert expected_reason in reason


def test_synthetic_pairs_are_compared_with_both_controls(tmp_path):
    blocks = [{"kind": "gan", "label": "gan"}, SEGMENT | {"parent": "gan"}, SEGMENT, SEGMENT | {"extra": "repeated"}]
    scores = {None: 0.6, "synthetic": 0.7, "repeated": 0.8}
    report_tables = tables(write_store(tmp_path, lambda run: scores[getattr(run.spec, "extra", None)], *blocks))
    assert list(get_claim_rows(report_tables, "GAN data helps")["verdict"]) == ["supported", "contradicted"]
    assert list(report_tables["gan"].numbers["f1_mean"]) == pytest.approx([60, 80, 70], abs=1)


@pytest.mark.parametrize(
    "overrides", [{"epochs": 30}, {"train_images": 100}, {"crop_size": 128}, {"extra": "repeated"}], ids=str
)
def test_no_value_is_bold_across_training_budgets(tmp_path, overrides):
    store = write_store(tmp_path, score_by_method, SEGMENT, SEGMENT | {"model": "unet"} | overrides)
    assert not tables(store)["scores"].bold and not pivot(store).bold


def test_best_of_one_budget_is_not_bold_beside_a_better_value(tmp_path):
    blocks = [{"kind": "agent", "grid.agent": ["dqn", "ppo"]}, {"kind": "agent", "agent": "td3", "episodes": 200}]
    scores = {"dqn": 0.8, "ppo": 0.5, "td3": 0.9}
    assert not tables(write_store(tmp_path, lambda run: scores[run.method], *blocks))["agents"].bold

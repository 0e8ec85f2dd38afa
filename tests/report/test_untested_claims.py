"""Trivial runs and studies far below the paper's scale leave a claim untested."""

import pytest

from porelab import collect
from porelab.core.storage.store import Store
from porelab.report import run_scores, tables, write_report
from tests.helpers import write_spots_dataset
from tests.report.synthetic_stores import get_claim_rows, write_store

ABLATION = {"kind": "segment", "grid.model": ["usamnet", "usamnet-no-uga"]}
AGENTS = {"kind": "agent", "grid.agent": ["attention-sac", "sac"]}
CLASSIFIERS = {"kind": "poretype", "grid.model": ["forest", "window-cnn"]}
CLAIMED_WINNERS = ("usamnet", "attention-sac", "forest")


def score_as_claimed(run):
    return 0.9 if run.method in CLAIMED_WINNERS else 0.7


@pytest.mark.parametrize(
    ("block", "claim", "trivial_score", "baseline_score"),
    [
        (ABLATION, "UGA helps", 0, 200 / 11),
        (ABLATION, "UGA helps", 0.19, 200 / 11),
        (AGENTS, "Attention SAC converges higher", 0.01, 300),
        (CLASSIFIERS, "The forest beats the CNN", 0.34, 100 / 3),
    ],
)
def test_trivial_run_is_flagged_and_leaves_claim_untested(tmp_path, block, claim, trivial_score, baseline_score):
    store = write_store(tmp_path, lambda run: trivial_score if run.method in CLAIMED_WINNERS else 0.45, block)
    collect([store], tmp_path / "collected")
    for report_tables in (tables(store), tables(tmp_path / "collected")):
        (row,) = get_claim_rows(report_tables, claim).itertuples()
        assert row.verdict == "not tested" and "trivial predictor" in row.reason and "3 of 3 runs" in row.reason
        flagged = report_tables["trivial-runs"].numbers
        assert set(flagged["method"]) < set(CLAIMED_WINNERS)
        assert list(flagged["baseline_score"]) == pytest.approx([baseline_score] * 3)
    assert set(run_scores(store).query("trivial")["run_id"]) == set(flagged["run_id"])


@pytest.mark.parametrize(("validation_f1", "test_f1", "expected"), [(0, 0.9, "not tested"), (0.9, 0, "contradicted")])
def test_validation_data_decides_whether_a_run_is_trivial(tmp_path, validation_f1, test_f1, expected):
    store = write_store(
        tmp_path,
        lambda run: test_f1 if run.method == "usamnet" else 0.7,
        ABLATION,
        get_validation_score=lambda run: validation_f1,
    )
    assert list(get_claim_rows(tables(store), "UGA helps")["verdict"]) == [expected]


def test_validation_split_without_defects_leaves_claim_untested(tmp_path):
    store = Store(write_store(tmp_path, score_as_claimed, ABLATION))
    for run_id in store.list_done_ids():
        keys = {"image": "a", "group": "a", "image_label": True, "tp": 0, "fp": 0, "tn": 9}
        store.get_run_directory(run_id).write_table(
            "images", [keys | {"split": "val", "fn": 0}, keys | {"split": "test", "fn": 1}]
        )
    (row,) = get_claim_rows(tables(store), "UGA helps").itertuples()
    assert row.verdict == "not tested" and "too few classes" in row.reason


def test_one_trivial_seed_is_visible_and_its_configuration_is_never_bold(tmp_path):
    store = write_store(
        tmp_path,
        score_as_claimed,
        ABLATION,
        get_validation_score=lambda run: 0 if (run.method, run.spec.seed) == ("usamnet", 1) else 0.8,
    )
    table = tables(store)["ablation"]
    assert list(table.text["Seeds"]) == ["3, 1 trivial", "3"] and "trivial predictor" in table.caption
    assert not table.bold
    write_report(tmp_path / "report", store)
    assert "No better than a trivial predictor: 1." in (tmp_path / "report" / "report.html").read_text()


@pytest.mark.parametrize(("in_domain_f1", "expected"), [(0, "not tested"), (0.8, "contradicted")])
def test_transfer_is_tested_only_by_a_network_that_learned_its_training_data(tmp_path, in_domain_f1, expected):
    write_spots_dataset(tmp_path / "spots")
    blocks = [{"kind": "segment", "label": "trained"}, {"kind": "evaluate", "parent": "trained", "data": "spots"}]
    store = write_store(tmp_path, lambda run: in_domain_f1 if run.spec.kind == "segment" else 0.1, *blocks)
    assert list(get_claim_rows(tables(store), "It transfers without fine-tuning")["verdict"]) == [expected]


@pytest.mark.parametrize(
    ("block", "overrides", "claim", "expected_reason"),
    [
        (ABLATION, {"width": 16}, "UGA helps", "width 16 of 64"),
        (ABLATION, {"epochs": 24}, "UGA helps", "epochs 24 of 50"),
        (ABLATION, {"crop_size": 64}, "UGA helps", "crop_size 64 of 256"),
        (ABLATION, {"train_images": 20}, "UGA helps", "train_images 20 of 300"),
        (AGENTS, {"episodes": 200}, "Attention SAC converges faster", "episodes 200 of 2,000"),
        (CLASSIFIERS, {"train_images": 2}, "The forest beats the CNN", "train_images 2 of 8"),
    ],
)
def test_full_scale_runs_test_a_claim_regardless_of_small_ones(tmp_path, block, overrides, claim, expected_reason):
    def score_small_study_against_claim(run):
        is_small = all(getattr(run.spec, key) == value for key, value in overrides.items())
        return 1.6 - score_as_claimed(run) if is_small else score_as_claimed(run)

    store = write_store(tmp_path, score_small_study_against_claim, block | overrides, block)
    full_scale, small = get_claim_rows(tables(store), claim).itertuples()
    assert full_scale.verdict == "supported"
    assert (small.verdict, small.reason) == ("not tested", f"Far below the paper's scale: {expected_reason}.")

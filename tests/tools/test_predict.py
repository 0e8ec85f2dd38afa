"""Tests of `porelab predict` and `porelab export`."""

import json
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from PIL import Image

from porelab import InputError, export, load, predict
from porelab.core.storage.store import Store
from porelab.segmentation.network_loading import load_trained_network
from porelab.segmentation.prediction import predict_ensemble
from tests.helpers import TINY_SEGMENT_BLOCK, generate_spots, run_job_in_process, save_image, write_job

CONVERGING_BLOCK = TINY_SEGMENT_BLOCK | {"epochs": 12, "width": 8, "learning_rate": 0.01, "classification_weight": 0.02}


class TrainedRuns(NamedTuple):
    project_directory: Path
    run_directories: list[Path]
    """Two `segment` runs, then their ensemble."""


@pytest.fixture(scope="module")
def trained_runs(tmp_path_factory):
    project_directory = tmp_path_factory.mktemp("trained")
    blocks = [CONVERGING_BLOCK | {"label": "a", "seeds": [0, 1]}, {"kind": "ensemble", "parent": "a"}]
    runs = run_job_in_process(write_job(project_directory, *blocks), project_directory / "results").runs
    return TrainedRuns(project_directory, [project_directory / "results" / "runs" / run.id for run in runs])


def read_image(path):
    return np.asarray(Image.open(path))


def test_predicted_masks_match_the_scored_masks(trained_runs, tmp_path):
    project_directory, run_directory = trained_runs.project_directory, trained_runs.run_directories[0]
    result = predict(
        run_directory.name[:8],
        project_directory / "spots" / "images",
        tmp_path,
        2.0,
        store=project_directory / "results",
    )
    for row in load(project_directory / "results", "images", run_ids=[run_directory.name]).itertuples():
        assert (read_image(tmp_path / "masks" / row.image) > 0).sum() == row.tp + row.fp
    assert result.images.uncertainty.is_monotonic_decreasing and list(result.images.review_rank) == list(range(1, 21))
    assert len(result.pores) > 15 and (result.pores.area_um2 == 4 * result.pores.area_px).all()
    assert all(len(list((tmp_path / name).iterdir())) == 20 for name in ("uncertainty", "denoised", "overlays"))


@pytest.mark.parametrize("run_index", [0, 2])
def test_large_image_is_tiled_at_the_training_scale_without_seams(trained_runs, tmp_path, run_index):
    image, ground_truth = generate_spots(0, (203, 331))
    save_image(tmp_path / "in" / "a.png", image)
    save_image(tmp_path / "in" / "b.png", image.astype(np.uint16) * 257)
    save_image(tmp_path / "in" / "tiny.png", image[:5, :9])
    result = predict(trained_runs.run_directories[run_index], tmp_path / "in", tmp_path / "out")
    mask = read_image(tmp_path / "out" / "masks" / "a.png") > 0
    assert 2 * (mask & ground_truth).sum() / (mask.sum() + ground_truth.sum()) > 0.8
    assert (mask == (read_image(tmp_path / "out" / "masks" / "b.png") > 0)).mean() > 0.999
    assert result.pores[result.pores.image == "a.png"].area_px.sum() == mask.sum()
    assert result.pores.area_um2.isna().all() and result.pores.pore_type.isna().all()


def test_predict_reports_a_corrupt_file_and_does_not_overwrite_user_masks(trained_runs, cli, tmp_path):
    shutil.copytree(trained_runs.project_directory / "spots", tmp_path / "spots")
    cli_result = cli("predict", trained_runs.run_directories[0], "spots/images", "--out=spots")
    assert cli_result.code == 2 and "masks/s000.png is not this command's file" in cli_result.err
    (tmp_path / "spots" / "images" / "s003.png").write_text("no")
    cli_result = cli("predict", trained_runs.run_directories[0], "spots/images", "--out=out", "--json")
    assert cli_result.code == 2 and "s003.png" in cli_result.err and len(json.loads(cli_result.out)["images"]) == 19
    assert len(pd.read_parquet(tmp_path / "out" / "images.parquet")) == 19


def test_predict_executes_user_code_only_if_passed_as_code(tmp_path, store):
    (tmp_path / "user_model.py").write_text(
        "import torch\ndef Net(width): return torch.nn.Conv2d(1, 1, 3, padding=1)\n"
    )
    (run,) = run_job_in_process(write_job(tmp_path, TINY_SEGMENT_BLOCK | {"model": "user_model.py:Net"}), store).runs
    (tmp_path / "user_model.py").rename(tmp_path / "moved.py")
    with pytest.raises(InputError, match="--code"):
        predict(run.id, tmp_path / "spots/images", tmp_path / "out", store=store)
    result = predict(run.id, tmp_path / "spots/images", tmp_path / "out", store=store, code=tmp_path / "moved.py")
    assert len(result.images) == 20


def test_onnx_masks_match_predicted_masks(trained_runs, tmp_path):
    export_result = export(trained_runs.run_directories[0], tmp_path)
    assert (
        export_result.output_names == ["probability", "uncertainty", "denoised"]
        and b"site-packages" not in export_result.path.read_bytes()
    )
    image_path = trained_runs.project_directory / "spots" / "images" / "s000.png"
    predict(trained_runs.run_directories[0], image_path, tmp_path / "out")
    probability = onnxruntime.InferenceSession(export_result.path).run(
        None, {"image": read_image(image_path)[None, None] / np.float32(255)}
    )[0]
    mask = read_image(tmp_path / "out" / "masks" / "s000.png") > 0
    assert mask.any() and ((probability[0, 0] >= 0.5) != mask).sum() <= 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"model": "usamnet-evidential"},
        {"model": "mc-dropout-unet"},
        {"model": "cbam-unet", "test_scales": 2, "test_flips": True},
        {"model": "smp:fpn/resnet18.a1_in1k", "pretrained": False, "image_size": 64},
    ],
)
def test_onnx_outputs_match_the_stored_network(tmp_path, store, settings):
    (run,) = run_job_in_process(write_job(tmp_path, TINY_SEGMENT_BLOCK | {"epochs": 1} | settings), store).runs
    session = onnxruntime.InferenceSession(export(run.id, tmp_path / "a.onnx", store=store).path)
    shape = (run.spec.size_px, run.spec.size_px)
    images = np.stack([generate_spots(seed, shape)[0] for seed in range(5)])[:, None] / np.float32(255)
    output_names = [output.name for output in session.get_outputs()]
    actual = dict(zip(output_names, session.run(None, {"image": images}), strict=True))

    network = load_trained_network(Store.from_path(store).get_run_directory(run.id))[1].eval()
    with torch.no_grad():
        if run.spec.model == "mc-dropout-unet":
            expected = {"probability": network(torch.from_numpy(images)).logits.sigmoid()}
        else:
            prediction = predict_ensemble([network], torch.from_numpy(images), run.spec)
            maps = {
                "probability": prediction.probability,
                "uncertainty": prediction.uncertainty,
                "denoised": prediction.denoised,
            }
            expected = {name: values for name, values in maps.items() if values is not None}
    assert actual.keys() == expected.keys()
    for name, expected_map in expected.items():
        # Relative to the map's variation, which is small after one epoch.
        assert abs(actual[name] - expected_map.numpy()).max() < 0.01 * expected_map.std().item(), name

"""User-defined models and pretrained encoders."""

import pytest
import safetensors.torch
import timm
import torch

from porelab import InputError, expand_job, run
from porelab.core.storage.store import Store
from porelab.segmentation.network_loading import build_network
from porelab.segmentation.pretrained_weights import cache_weights
from tests.helpers import TINY_SEGMENT_BLOCK, compute_grouped_f1, run_job_in_process, write_job

USER_MODEL_SOURCE = """
from torch import nn

def Good(width):
    return nn.Sequential(nn.Conv2d(1, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU(), nn.Conv2d(width, 1, 1))

def WrongShape(width):
    return nn.Conv2d(1, 1, 3)
"""
RESNET_BLOCK = TINY_SEGMENT_BLOCK | {"model": "smp:unet/resnet18.a1_in1k"}


@pytest.mark.parametrize("reference", ["my_nets/small.py:Good", "my_nets.small:Good"])
def test_user_model_trains_and_its_source_affects_the_run_id(tmp_path_factory, reference):
    directory = tmp_path_factory.mktemp("user")
    (directory / "my_nets").mkdir()
    (directory / "my_nets" / "small.py").write_text(USER_MODEL_SOURCE)
    path = write_job(directory, TINY_SEGMENT_BLOCK | {"model": reference, "epochs": 25, "learning_rate": 0.1})
    (original_run,) = run_job_in_process(path, directory / "results").runs
    assert compute_grouped_f1(directory / "results")["Good"] > 0.8
    (directory / "my_nets" / "small.py").write_text(USER_MODEL_SOURCE.replace("ReLU", "GELU"))
    assert expand_job(path, directory / "results").runs[0].id != original_run.id


@pytest.mark.parametrize(
    ("model", "expected_message"),
    [
        ("nets.py:WrongShape", "shaped like its input"),
        ("nets.py:Goood", "Did you mean 'Good'"),
        ("smp:unett/resnet18", "unett"),
        ("smp:unet/resnet81", "resnet81"),
    ],
)
def test_invalid_model_is_rejected_before_the_job_starts(tmp_path, store, model, expected_message):
    (tmp_path / "nets.py").write_text(USER_MODEL_SOURCE)
    with pytest.raises(InputError, match=expected_message):
        run(write_job(tmp_path, TINY_SEGMENT_BLOCK | {"model": model}), store)
    assert not (store / "runs").exists()


def test_pretrained_weights_from_a_directory_initialize_the_encoder(tmp_path, store, monkeypatch):
    weights = timm.create_model("resnet18").state_dict()
    safetensors.torch.save_file(weights, tmp_path / "resnet18.a1_in1k.safetensors")
    monkeypatch.setenv("PORELAB_WEIGHTS", str(tmp_path))
    (planned_run,) = expand_job(write_job(tmp_path, RESNET_BLOCK), store).runs
    network = build_network(planned_run, cache_weights(Store.from_path(store), "resnet18.a1_in1k"))
    assert torch.equal(network.net.encoder.model.layer3[1].conv2.weight, weights["layer3.1.conv2.weight"])


def test_missing_pretrained_weights_raise_instead_of_initializing_randomly(tmp_path, store, monkeypatch):
    monkeypatch.setenv("PORELAB_WEIGHTS", str(tmp_path))
    with pytest.raises(InputError, match="weights of resnet18.a1_in1k cannot be fetched.*pretrained = false"):
        run(write_job(tmp_path, RESNET_BLOCK), store)

"""Corruption that keeps a file's length: a cache is rebuilt, a checkpoint falls back, and weights are rejected."""

import io
import shutil
from itertools import islice

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

from porelab import InputError, expand_job
from porelab.core import checksums
from porelab.core.context import RunContext
from porelab.core.errors import ClaimLostError, RunError
from porelab.core.storage.store import RunDirectory, Store
from porelab.fitting.checkpoints import load_checkpoint, save_checkpoint
from porelab.fitting.weights import WEIGHTS_FILE_NAME, load_weights, save_weights
from porelab.imaging.datasets.array_cache import PackEntry, load_or_build_pack
from porelab.imaging.datasets.loading import open_dataset
from porelab.poretypes.forest import FOREST_FILE_NAME, ForestClassifier
from porelab.poretypes.labels import iter_labeled_sections
from porelab.segmentation.pretrained_weights import cache_weights
from tests.helpers import REPOSITORY, TINY_SEGMENT_BLOCK, iterate_run_steps, write_job, write_spots_dataset

PLANES = np.arange(128, dtype=np.uint8).reshape(2, 8, 8)
JSON_CORRUPTIONS = {
    "empty": lambda content: b"",
    "binary": lambda content: b"\xff" * len(content),
    "other type": lambda content: b"[]",
    "other digit": lambda content: content.replace(b" 8", b" 4").replace(b" 32,", b" 31,"),
}


def flip_bit(path, offset=None):
    content = bytearray(path.read_bytes())
    content[len(content) // 2 if offset is None else offset] ^= 1
    path.write_bytes(content)


def test_weights_with_any_corrupt_byte_are_rejected_by_name(tmp_path):
    save_weights(run_directory := RunDirectory(tmp_path), {"bias": torch.arange(4.0)})
    for weights in (load_weights(run_directory), safetensors.torch.load_file(tmp_path / WEIGHTS_FILE_NAME)):
        assert weights["bias"].tolist() == [0, 1, 2, 3]
    for offset in range((tmp_path / WEIGHTS_FILE_NAME).stat().st_size):
        flip_bit(tmp_path / WEIGHTS_FILE_NAME, offset)
        with pytest.raises(RunError, match=f"{tmp_path / WEIGHTS_FILE_NAME} is damaged"):
            load_weights(run_directory)
        flip_bit(tmp_path / WEIGHTS_FILE_NAME, offset)


def test_corrupt_forest_is_rejected_by_name_or_refitted_if_its_run_is_unfinished(tmp_path, store):
    settings = {"kind": "poretype", "data": "spots", "pixel_size_um": 10, "trees": 2, "samples_per_class": 20}
    (run,) = expand_job(write_job(tmp_path, settings), store).runs
    context = RunContext(Store.from_path(store), Store.from_path(store).get_run_directory(run.id))
    sections, path = list(iter_labeled_sections(run, context, "train")), context.run_directory.path / FOREST_FILE_NAME
    ForestClassifier(run.spec).fit_or_load(sections, context)
    expected_content = path.read_bytes()
    flip_bit(path, expected_content.index(safetensors.numpy.load_file(path)["threshold"].tobytes()))
    with pytest.raises(RunError, match=f"{path} is damaged"):
        ForestClassifier(run.spec).load_weights(context.run_directory)
    ForestClassifier(run.spec).fit_or_load(sections, context)
    assert path.read_bytes() == expected_content


def test_checkpoint_with_any_corrupt_byte_falls_back_to_the_previous_one(tmp_path):
    run_directory = RunDirectory(tmp_path)
    for epoch in (1, 2):
        save_checkpoint(run_directory, {"epoch": epoch})
    content = (path := tmp_path / "checkpoint.pt").read_bytes()
    assert torch.load(path, weights_only=True) == load_checkpoint(run_directory) == {"epoch": 2}
    for offset in range(len(content)):
        path.write_bytes(content)
        flip_bit(path, offset)
        assert load_checkpoint(run_directory) == {"epoch": 1}
    save_checkpoint(run_directory, {"epoch": 2})
    flip_bit(path)
    assert load_checkpoint(run_directory) == {"epoch": 1}
    run_directory.delete_checkpoints()
    assert not list(tmp_path.iterdir())


def test_corrupt_checkpoint_of_format_1_is_detected(tmp_path):
    (source,) = (REPOSITORY / "tests" / "fixtures" / "store-1").rglob("checkpoint.pt")
    content = source.read_bytes()
    path = shutil.copyfile(source, tmp_path / "checkpoint.pt")
    assert load_checkpoint(RunDirectory(tmp_path))["epoch"] == 1
    tensor = max(torch.load(io.BytesIO(content))["state"]["network"].values(), key=torch.numel)
    flip_bit(path, content.index(tensor.flatten()[:1].numpy().tobytes()))
    assert load_checkpoint(RunDirectory(tmp_path)) is None


def test_save_checkpoint_changes_nothing_after_the_claim_is_lost(tmp_path):
    save_checkpoint(run_directory := RunDirectory(tmp_path, fence_path=tmp_path / "fence"), {"epoch": 1})
    run_directory.fence_path.touch()
    with pytest.raises(ClaimLostError):
        save_checkpoint(run_directory, {"epoch": 2})
    assert torch.load(tmp_path / "checkpoint.pt") == {"epoch": 1}


@pytest.mark.parametrize(("corrupt_count", "expected_step"), [(1, 1), (2, 0)])
def test_run_with_corrupt_checkpoints_has_identical_weights(tmp_path, store, corrupt_count, expected_step):
    (run,) = expand_job(write_job(tmp_path, TINY_SEGMENT_BLOCK | {"epochs": 3}), store).runs
    list(iterate_run_steps(run, tmp_path / "uninterrupted"))
    steps = iterate_run_steps(run, store)
    list(islice(steps, 3))
    steps.close()
    run_directory = Store.from_path(store).get_run_directory(run.id)
    for path in run_directory.checkpoint_paths[:corrupt_count]:
        flip_bit(path)
    assert [progress.step for progress in iterate_run_steps(run, store)] == list(range(expected_step, 4))
    assert "checkpoint.pt is corrupt" in (run_directory.path / "attempt-000.log").read_text()
    for name in (WEIGHTS_FILE_NAME, "history.parquet"):
        expected_path = tmp_path / "uninterrupted" / "runs" / run.id / name
        assert (run_directory.path / name).read_bytes() == expected_path.read_bytes()


@pytest.fixture
def load_pack(tmp_path, store):
    """Assert that the pack is correct, and return how often it was built so far."""
    (tmp_path / "scratch").mkdir()
    builds = []

    def build_entries():
        builds.append([PackEntry("a", "a", PLANES)])
        return builds[-1]

    def load_pack(use_scratch=False):
        context = RunContext(
            Store.from_path(store),
            RunDirectory(tmp_path),
            scratch_directory=tmp_path / "scratch" if use_scratch else None,
        )
        assert np.array_equal(load_or_build_pack("key", context, build_entries).get_planes(0), PLANES)
        return len(builds)

    return load_pack


@pytest.mark.parametrize(
    ("patterns", "use_scratch", "expected_build_count"),
    [(["results/**/*.bin"], False, 2), (["scratch/*.bin"], True, 1), (["results/**/*.bin", "scratch/*.bin"], True, 2)],
)
def test_corrupt_array_is_rebuilt_or_copied_again(tmp_path, load_pack, patterns, use_scratch, expected_build_count):
    assert load_pack(use_scratch) == load_pack(use_scratch) == 1
    for pattern in patterns:
        flip_bit(next(tmp_path.glob(pattern)))
    assert load_pack(use_scratch) == expected_build_count


def test_unchanged_array_is_hashed_once_per_process(load_pack, store, monkeypatch):
    hashed_paths, hash_file = [], checksums.hash_file
    monkeypatch.setattr(checksums, "TIMESTAMP_RESOLUTION_S", -1)
    monkeypatch.setattr(checksums, "hash_file", lambda path: hashed_paths.append(path) or hash_file(path))
    assert [load_pack() for _ in range(4)] == [1] * 4 and len(hashed_paths) == 1
    flip_bit(shutil.copy2(hashed_paths[0], store / "copy"))
    (store / "copy").replace(hashed_paths[0])
    assert load_pack() == 2


@pytest.mark.parametrize("corruption", JSON_CORRUPTIONS)
def test_corrupt_cache_json_is_rebuilt(tmp_path, store, load_pack, corruption):
    data_directory = str(write_spots_dataset(tmp_path / "spots"))
    expected_source = open_dataset(data_directory, store / "cache").build_source("spots")
    load_pack()
    contents = {path: path.read_bytes() for path in store.rglob("*.json")}
    assert len(contents) == 3  # The image index, the related pairs and the array cache.
    for path, content in contents.items():
        path.write_bytes(JSON_CORRUPTIONS[corruption](content))
    assert open_dataset(data_directory, store / "cache").build_source("spots") == expected_source
    assert load_pack() == 2
    assert {path: path.read_bytes() for path in contents} == contents


def test_corrupt_pretrained_weights_are_fetched_again_and_never_used(tmp_path, store, monkeypatch):
    safetensors.torch.save_file({"bias": torch.arange(4.0)}, source := tmp_path / "encoder.a1.safetensors")
    expected_content = source.read_bytes()
    monkeypatch.setenv("PORELAB_WEIGHTS", str(tmp_path))
    flip_bit(path := cache_weights(Store.from_path(store), "encoder.a1"), -1)
    assert cache_weights(Store.from_path(store), "encoder.a1").read_bytes() == expected_content

    source.unlink()
    path.with_suffix(".json").unlink()
    assert cache_weights(Store.from_path(store), "encoder.a1") == path, "a cache without a checksum needs no source"
    flip_bit(path, -1)
    with pytest.raises(InputError, match="encoder.a1"):
        cache_weights(Store.from_path(store), "encoder.a1")

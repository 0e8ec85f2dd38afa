"""Held-out images never reach training, and model selection never uses test data."""

import numpy as np
import pytest

from porelab import load
from porelab.segmentation.batches import BatchLoader
from tests.helpers import (
    TINY_SEGMENT_BLOCK,
    generate_spots,
    run_job_in_process,
    save_image,
    write_job,
    write_spots_dataset,
)

GAN_BLOCK = {"kind": "gan", "label": "g", "data": "spots", "image_size": 32, "width": 4, "epochs": 2}
CHILD_BLOCK = TINY_SEGMENT_BLOCK | {"parent": "g", "extra_pairs": 24, "epochs": 3}
IMAGE_PLANE, MASK_PLANE = 0, 1


def train_models(directory, validation_seed=100, test_seed=200, blocks=(GAN_BLOCK, CHILD_BLOCK)):
    """Run `blocks` on a new data set in `directory`, and return the bytes of each run's weights."""
    for split, count, first_seed in (("train", 12, 0), ("val", 3, validation_seed), ("test", 3, test_seed)):
        write_spots_dataset(directory / "spots" / split, count, first_seed=first_seed)
    job = run_job_in_process(write_job(directory, *blocks), directory / "results")
    return [(directory / "results" / "runs" / run.id / "weights.safetensors").read_bytes() for run in job.runs]


def load_history(directory, split):
    rows = load(directory / "results", "history")
    return rows[rows["split"] == split].sort_values(["kind", "step", "metric"])["value"].tolist()


def test_test_images_affect_no_weights_and_validation_images_affect_no_gradients(tmp_path):
    baseline, other_test, other_validation = (tmp_path / name for name in "abc")
    expected_weights = train_models(baseline)
    assert train_models(other_test, test_seed=300) == expected_weights
    assert load_history(other_test, "val") == load_history(baseline, "val")
    assert train_models(other_validation, validation_seed=300)[0] == expected_weights[0], "the GAN reads neither split"
    assert load_history(other_validation, "train") == load_history(baseline, "train")
    assert load_history(other_validation, "val") != load_history(baseline, "val")


@pytest.fixture
def training_pairs(monkeypatch):
    """The image-mask pairs that each run's `BatchLoader` yields for training."""
    pairs_by_loader, iter_batches = {}, BatchLoader.iter_batches

    def record_batches(self, windows, batch_size, fill_last_batch=False):
        for batch in iter_batches(self, windows, batch_size, fill_last_batch):
            if fill_last_batch:
                pairs_by_loader.setdefault(self, []).extend(batch[:, :, 0].transpose(0, 1).numpy())
            yield batch

    monkeypatch.setattr(BatchLoader, "iter_batches", record_batches)
    return pairs_by_loader


def serialize_rotations(seeds, plane_index):
    return {
        np.rot90(generate_spots(seed, is_clean=seed % 5 == 4)[plane_index], rotation).astype(np.uint8).tobytes()
        for seed in seeds
        for rotation in range(4)
    }


def test_rotated_duplicate_of_a_test_image_is_excluded_from_training(tmp_path, training_pairs):
    image, mask = (np.rot90(plane) for plane in generate_spots(200))
    save_image(tmp_path / "spots" / "train" / "images" / "duplicate.png", image)
    save_image(tmp_path / "spots" / "train" / "masks" / "duplicate.png", mask)
    train_models(tmp_path)
    gan_images, child_images = ({pair[IMAGE_PLANE].tobytes() for pair in pairs} for pairs in training_pairs.values())
    assert gan_images == serialize_rotations(range(12), IMAGE_PLANE)
    assert child_images > gan_images
    assert child_images.isdisjoint(serialize_rotations([100, 101, 102, 200, 201, 202], IMAGE_PLANE))


def test_synthetic_masks_are_new_and_the_control_run_gets_equally_many_updates(tmp_path, training_pairs):
    train_models(tmp_path, blocks=(GAN_BLOCK, CHILD_BLOCK, CHILD_BLOCK | {"parent": None, "extra": "repeated"}))
    _, child_pairs, control_pairs = training_pairs.values()
    real_images = serialize_rotations(range(12), IMAGE_PLANE)
    assert len(child_pairs) == len(control_pairs) == 3 * (4 * 12 + 24)
    assert {image.tobytes() for image, _ in control_pairs} == real_images
    synthetic_masks = [mask for image, mask in child_pairs if image.tobytes() not in real_images]
    nonempty_masks = [mask.tobytes() for mask in synthetic_masks if mask.any()]
    assert len(synthetic_masks) == 3 * 24 and len(nonempty_masks) > 40
    assert serialize_rotations(range(12), MASK_PLANE).isdisjoint(nonempty_masks)

"""Training recipes: their defaults, augmentation and inference options."""

import pytest
import torch

from porelab import InputError, expand_job, load
from porelab.core.model_registry import MODELS
from porelab.core.specs.segmentation import SegmentSpec
from porelab.fitting.batch_norm_folding import fold_batch_norm
from porelab.fitting.hardware import Hardware
from porelab.segmentation.augmentation import augment_batch
from porelab.segmentation.network_loading import build_network
from porelab.segmentation.prediction import predict_ensemble
from tests.helpers import (
    TINY_SEGMENT_BLOCK,
    compute_grouped_f1,
    generate_spots,
    iterate_run_steps,
    run_job_in_process,
    write_job,
)

USER_BLOCK = TINY_SEGMENT_BLOCK | {"recipe": None, "batch_size": None}


def resolve_spec(directory, block):
    return expand_job(write_job(directory, block), directory / "results").runs[0].spec


def test_tuned_recipe_is_the_default_only_for_user_data_and_settings_override_it(tmp_path):
    tuned = resolve_spec(tmp_path, USER_BLOCK)
    assert (tuned.recipe, tuned.patch_size, tuned.batch_size, tuned.test_flips) == ("tuned", 32, 8, True)
    assert resolve_spec(tmp_path, USER_BLOCK | {"recipe": "tuned"}) == tuned
    assert resolve_spec(tmp_path, {"kind": "segment"}).recipe == "paper"
    overridden = resolve_spec(tmp_path, USER_BLOCK | {"zoom": 1, "learning_rate": 0.001, "test_flips": False})
    assert (overridden.zoom, overridden.learning_rate, overridden.test_flips, overridden.dice_weight) == (
        None,
        0.001,
        None,
        1,
    )
    assert resolve_spec(tmp_path, USER_BLOCK | {"model": "vgg16-unet"}).learning_rate < tuned.learning_rate
    with pytest.raises(InputError, match="patch_size must be"):
        resolve_spec(tmp_path, USER_BLOCK | {"patch_size": 64})


def test_augmentation_keeps_image_and_mask_aligned_and_does_not_blur_unzoomed_patches():
    torch.manual_seed(0)
    image, mask = (torch.from_numpy(plane).float().expand(64, 1, -1, -1) for plane in generate_spots(0, (64, 64)))
    images, masks = augment_batch(mask, mask, SegmentSpec(image_size=64, patch_size=32, zoom=2.2))
    assert images.shape == (64, 1, 32, 32) and torch.equal(images >= 0.5, masks > 0)
    assert len(masks.sum((1, 2, 3)).unique()) > 30
    windows = torch.cat([view.unfold(0, 32, 1).unfold(1, 32, 1) for view in (image[0, 0], image[0, 0].flip(1))])
    for patch in augment_batch(image, mask, SegmentSpec(image_size=64, patch_size=32))[0][:8, 0]:
        assert (windows - patch).abs().amax((2, 3)).min() < 0.01


@pytest.mark.parametrize("corner", [(0, 0), (125, 3), (40, 126), (70, 60)])
def test_defect_share_sets_the_fraction_of_patches_with_a_defect_at_any_position(corner):
    torch.manual_seed(0)
    mask = torch.zeros(400, 1, 128, 128)
    mask[..., corner[0] : corner[0] + 2, corner[1] : corner[1] + 2] = 1

    def measure_defect_fraction(**settings):
        return (
            augment_batch(mask, mask, SegmentSpec(image_size=128, patch_size=32, **settings))[1].amax((1, 2, 3)).mean()
        )

    assert measure_defect_fraction() < 0.2 and 0.42 < measure_defect_fraction(defect_share=0.5) < 0.65
    assert measure_defect_fraction(defect_share=1) == 1


def test_unzoomed_share_keeps_patches_sharp_and_defect_free_images_are_cropped_at_many_positions():
    torch.manual_seed(0)
    pixel_indices = torch.arange(64.0**2).view(64, 64).expand(400, 1, -1, -1)
    spec = SegmentSpec(image_size=64, patch_size=16, zoom=2.2, unzoomed_share=0.8, defect_share=1)
    patches = augment_batch(pixel_indices, torch.zeros_like(pixel_indices), spec)[0].flatten(1)
    is_sharp = (patches - patches.round()).abs().amax(1) < 0.01
    assert 0.72 < is_sharp.float().mean() < 0.88 and len(patches[is_sharp].amin(1).round().unique()) > 250


def test_tuned_recipe_converges_and_resumes_bit_identically(tmp_path):
    job = write_job(tmp_path, USER_BLOCK | {"epochs": 10, "width": 8, "averaging": 0.1, "tone": 0.1, "test_scales": 2})
    (run,) = run_job_in_process(job, tmp_path / "uninterrupted").runs
    steps = iterate_run_steps(run, tmp_path / "resumed")
    assert [next(steps).step for _ in range(4)] == [0, 1, 2, 3]
    steps.close()
    run_job_in_process(job, tmp_path / "resumed")
    assert load(tmp_path / "uninterrupted", "images").equals(load(tmp_path / "resumed", "images"))
    learning_rates = load(tmp_path / "uninterrupted", "history").query("metric == 'learning_rate'").value
    assert compute_grouped_f1(tmp_path / "uninterrupted").item() > 0.6
    assert learning_rates.is_monotonic_decreasing and learning_rates.iloc[-1] < 1e-4
    assert set(load(tmp_path / "uninterrupted", "previews").role.dropna()) == {"best", "median", "worst"}


@torch.no_grad()
def test_batch_norm_folding_preserves_outputs_and_test_flips_make_predictions_symmetric(tmp_path):
    (run,) = expand_job(write_job(tmp_path, USER_BLOCK), tmp_path / "results").runs
    network, images = build_network(run), torch.rand(2, 1, 32, 32)
    network(images)
    folded_network = fold_batch_norm(network.eval())
    assert not any(isinstance(module, torch.nn.BatchNorm2d) for module in folded_network.modules())
    assert torch.allclose(folded_network(images).logits, network(images).logits, atol=1e-4)
    unmirrored, mirrored = (
        predict_ensemble([folded_network], view, run.spec).probability for view in (images, images.flip(3))
    )
    assert torch.allclose(unmirrored, mirrored.flip(3), atol=1e-6)


def test_fp16_falls_back_to_fp32_only_for_the_encoder_that_would_overflow():
    v100 = Hardware(torch.device("cpu"), torch.float16)
    fp32_models = [name for name, entry in MODELS.items() if v100.adjust_for_model(entry).dtype == torch.float32]
    assert fp32_models == ["vgg16-unet"]

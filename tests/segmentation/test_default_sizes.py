"""A user's images are downscaled only on request."""

import pytest

from porelab import InputError, expand_job, load
from tests.helpers import run_job_in_process, write_job, write_spots_dataset

SEGMENT = {"kind": "segment", "data": "spots", "label": "trained"}
GAN = {"kind": "gan", "data": "spots", "label": "gan"}
CHILD = {"kind": "segment", "parent": "gan"}
PAPER = {"recipe": "paper"}
CROPPED, RESIZED = (None, 256), (256, None)


@pytest.fixture
def expand_runs(tmp_path, store):
    def expand_blocks(*blocks, shape=(40, 300), **job_keys):
        write_spots_dataset(tmp_path / "spots", 4, shape)
        return expand_job(write_job(tmp_path, *blocks, **job_keys), store).runs

    return expand_blocks


def get_sizes(runs):
    return [(run.spec.image_size, run.spec.crop_size) for run in runs]


@pytest.mark.parametrize("block", [SEGMENT, SEGMENT | {"recipe": "tuned"}, GAN])
@pytest.mark.parametrize("shape", [(257, 40), (40, 1024), (40, 1025)])
def test_user_images_over_256_px_are_cropped_by_default(expand_runs, block, shape):
    assert get_sizes(expand_runs(block, shape=shape)) == [CROPPED]


@pytest.mark.parametrize("block", [SEGMENT, GAN])
def test_the_paper_recipe_and_image_size_request_a_resize(expand_runs, block):
    assert get_sizes(expand_runs(block | PAPER) + expand_runs(block | {"image_size": 256})) == [RESIZED] * 2
    assert get_sizes(expand_runs(block, shape=(256, 40))) == [RESIZED]


def test_a_segment_run_has_the_size_of_its_parent_gan(expand_runs):
    assert get_sizes(expand_runs(GAN, CHILD)) == [CROPPED] * 2
    assert get_sizes(expand_runs(GAN | {"crop_size": 64}, CHILD)) == [(None, 64)] * 2
    paper_runs = expand_runs(GAN | PAPER, CHILD | PAPER)
    assert paper_runs == expand_runs(GAN | {"image_size": 256}, CHILD | PAPER | {"image_size": 256})
    with pytest.raises(InputError, match="add that recipe to the GAN"):
        expand_runs(GAN, CHILD | PAPER)


@pytest.mark.parametrize("kind", ["evaluate", "ensemble"])
@pytest.mark.parametrize(
    ("parent_settings", "width_px", "expected_tiled"),
    [
        ({"data": "simulated-elo"}, 300, True),
        ({"data": "simulated-elo"}, 256, False),
        ({}, 300, True),
        (PAPER, 320, False),
        (PAPER, 1000, True),
    ],
)
def test_scoring_on_other_user_data_downscales_it_only_as_the_parent_requested(
    expand_runs, tmp_path, kind, parent_settings, width_px, expected_tiled
):
    write_spots_dataset(tmp_path / "other", 4, (40, width_px), first_seed=10)
    child = {"kind": kind, "parent": "trained", "data": "other"}
    runs = expand_runs(SEGMENT | parent_settings, child, seeds=[0, 1], data={"spots": "spots", "other": "other"})
    assert runs[-1].spec.tiled is expected_tiled


def test_search_trials_crop_user_images(tmp_path, store):
    write_spots_dataset(tmp_path / "spots", 4, (40, 300))
    job = write_job(tmp_path, SEGMENT, search={"trials": 2, "space": {"width": [2, 4]}})
    assert get_sizes(expand_job(job, store).search.corners) == [CROPPED] * 2


@pytest.mark.parametrize("job", ["u-samnet", "recipes"])
def test_shipped_jobs_resize_user_images_only_under_the_paper_recipe(tmp_path, store, job):
    data = {"am": write_spots_dataset(tmp_path / "am", 4, (40, 300))}
    for recipe, expected_size in {"paper": RESIZED, "tuned": CROPPED}.items():
        runs = expand_job(job, store, data, {"segment.recipe" if recipe == "paper" else "recipe": recipe}).runs
        assert set(get_sizes(run for run in runs if run.spec.kind in ("segment", "gan"))) == {expected_size}


def test_default_crops_train_and_score_on_mixed_sizes_without_erasing_a_defect(tmp_path, store):
    shapes = [(30, 300), (270, 40), (20, 20)]
    for index, shape in enumerate(shapes):
        for split_index, split in enumerate(["train", "val", "test"]):
            write_spots_dataset(tmp_path / "spots" / split, 1, shape, first_seed=5 * (3 * index + split_index))
    tiny_settings = {"width": 2, "epochs": 1}
    runs = run_job_in_process(
        write_job(tmp_path, GAN | tiny_settings, CHILD | tiny_settings | {"extra_pairs": 4}), store
    ).runs
    assert get_sizes(runs) == [CROPPED] * 2
    expected_areas = {height * width for height, width in shapes}
    assert set(load(store, "images")[["tp", "fp", "fn", "tn"]].sum(axis=1)) == expected_areas
    scalars = load(store, "scalars").set_index("name")["value"]
    assert scalars["training_objects"] > 20 and scalars["training_objects_erased"] == 0

"""Job files and run ids."""

import os
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from porelab import InputError, expand_job, find_job
from porelab.core.jobs import save_job
from porelab.core.storage.store import Store
from tests.helpers import TINY_SEGMENT_BLOCK, generate_spots, save_image, write_job, write_spots_dataset


def expand_run_ids(directory, *blocks, **job_keys):
    return [run.id for run in expand_job(write_job(directory, *blocks, **job_keys), directory / "results").runs]


def test_run_ids_match_released_stores(tmp_path):
    assert expand_run_ids(tmp_path, {"kind": "segment"}, {"kind": "gan"}, {"kind": "annotate"}) == [
        "2933d553cb106345",
        "0443e18a4ebc1ed5",
        "c801aca81c4e5ef5",
    ]


def test_run_id_excludes_names_paths_resources_and_explicit_defaults(tmp_path):
    expected_ids = expand_run_ids(tmp_path, TINY_SEGMENT_BLOCK)
    shutil.copytree(tmp_path / "spots", tmp_path / "moved")
    explicit_block = TINY_SEGMENT_BLOCK | {
        "data": "other",
        "model": "usamnet",
        "gate": "variance",
        "threshold": 0.5,
        "train_images": 999,
    }
    assert (
        expand_run_ids(tmp_path, explicit_block, name="x", data={"other": "moved"}, resources={"hours": 2})
        == expected_ids
    )


@pytest.mark.parametrize(
    "override", [{"epochs": 3}, {"gate": "sigmoid"}, {"noise_sigma": 0.1}, {"seeds": [1]}, {"model": "unet"}]
)
def test_run_id_depends_on_settings(tmp_path, override):
    assert expand_run_ids(tmp_path, TINY_SEGMENT_BLOCK) != expand_run_ids(tmp_path, TINY_SEGMENT_BLOCK | override)


def test_modified_mask_changes_run_id_despite_unchanged_mtime(tmp_path):
    previous_ids = expand_run_ids(tmp_path, TINY_SEGMENT_BLOCK)
    path = tmp_path / "spots" / "masks" / "s003.png"
    file_stat = path.stat()
    save_image(path, generate_spots(77)[1])
    os.utime(path, ns=(file_stat.st_atime_ns, file_stat.st_mtime_ns))
    assert expand_run_ids(tmp_path, TINY_SEGMENT_BLOCK) != previous_ids


def test_model_that_ignores_a_grid_axis_expands_to_one_run(tmp_path):
    block = TINY_SEGMENT_BLOCK | {"grid.gate": ["variance", "sigmoid"], "grid.model": ["usamnet", "unet"]}
    assert len(expand_run_ids(tmp_path, block)) == 3


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.integers(0, 5), min_size=1),
    st.lists(st.integers(1, 5), min_size=1),
    st.lists(st.integers(2, 5), min_size=1),
)
def test_grid_expands_to_product_of_distinct_values_in_any_order(tmp_path_factory, seeds, epochs, widths):
    directory = tmp_path_factory.mktemp("grid")
    actual_ids = expand_run_ids(
        directory, {"kind": "segment", "grid.epochs": epochs, "grid.width": widths}, seeds=seeds
    )
    assert len(actual_ids) == len(set(seeds)) * len(set(epochs)) * len(set(widths))
    assert set(actual_ids) == set(
        expand_run_ids(
            directory, {"kind": "segment", "grid.width": widths[::-1], "grid.epochs": epochs}, seeds=seeds[::-1]
        )
    )


def test_large_images_are_cropped_unless_image_size_is_set(tmp_path, store):
    write_spots_dataset(tmp_path / "big", 3, shape=(40, 1030))
    block = {"kind": "segment", "data": "big"}
    job = expand_job(write_job(tmp_path, block, block | {"image_size": 256}, data={"big": "big"}), store)
    assert [(run.spec.crop_size, run.spec.image_size) for run in job.runs] == [(256, None), (None, 256)]


def test_child_runs_inherit_parent_seed_and_data(tmp_path, store):
    blocks = (
        TINY_SEGMENT_BLOCK | {"label": "a"},
        {"kind": "evaluate", "parent": "a", "data": "simulated-elo"},
        {"kind": "ensemble", "parent": "a"},
    )
    first_parent, second_parent, first_child, second_child, ensemble = expand_job(
        write_job(tmp_path, *blocks, seeds=[3, 4]), store
    ).runs
    assert (first_child.parents, first_child.spec.seed, first_child.method) == ((first_parent.id,), 3, "usamnet")
    assert first_child.config_id == second_child.config_id and first_child.id != second_child.id
    assert set(ensemble.parents) == {first_parent.id, second_parent.id} and ensemble.data == first_parent.data


def test_override_applies_to_every_block_that_has_the_key(store):
    overrides = {"seeds": [7], "epochs": 2, "gan.epochs": 3, "model": ["unet"], "crop_size": 64}
    job = expand_job("ablation", store, changes=overrides)
    assert [(run.method, run.spec.epochs, run.spec.seed, run.spec.crop_size) for run in job.runs] == [
        ("pix2pix", 3, 7, 64),
        ("unet", 2, 7, 64),
    ]
    assert "deepcrack" in job.notes[0]


def test_including_job_contains_each_included_run_once(store):
    included_ids = [
        {run.id for run in expand_job(name, store).runs}
        for name in ("baselines", "ablation", "gan", "cross-dataset", "efficiency")
    ]
    all_ids = [run.id for run in expand_job("u-samnet", store).runs]
    assert sorted(all_ids) == sorted(set().union(*included_ids)) and len(all_ids) < sum(map(len, included_ids))


def test_find_job_returns_saved_job_until_its_file_changes(tmp_path, store):
    path = write_job(tmp_path, TINY_SEGMENT_BLOCK, name="saved")
    save_job(Store.from_path(store), expand_job(path, store, changes={"epochs": 9}))
    assert [find_job(job, store).runs[0].spec.epochs for job in (path, "saved")] == [9, 9]
    write_job(tmp_path, TINY_SEGMENT_BLOCK | {"epochs": 4}, name="saved")
    assert find_job(path, store).runs[0].spec.epochs == 4


def test_job_file_with_crlf_and_bom_expands_to_the_same_runs(tmp_path, store):
    expected_ids = expand_run_ids(tmp_path, TINY_SEGMENT_BLOCK)
    path = tmp_path / "job.toml"
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert [run.id for run in expand_job(path, store).runs] == expected_ids


def test_oversized_grid_is_rejected_before_expansion(tmp_path):
    axes = {f"grid.{key}": list(range(2, 102)) for key in ("epochs", "width", "batch_size", "mc_samples")}
    with pytest.raises(InputError, match="100,000,000 runs"):
        expand_run_ids(tmp_path, {"kind": "segment"} | axes)


GAN_BLOCK = {"kind": "gan", "label": "g", "data": "spots", "image_size": 32}


@pytest.mark.parametrize(
    ("blocks", "job_keys", "expected_message"),
    [
        ([TINY_SEGMENT_BLOCK | {"epochs": "5"}], {}, "epochs: should be a valid integer, but it is '5'"),
        ([TINY_SEGMENT_BLOCK | {"epochs": [1, 2]}], {}, r"write grid.epochs"),
        ([TINY_SEGMENT_BLOCK | {"grid.epochs": [1, 2]}], {}, "both set and a grid axis"),
        ([TINY_SEGMENT_BLOCK | {"seed": 3}], {}, "Did you mean 'seeds'"),
        ([TINY_SEGMENT_BLOCK | {"kind": "segmnt"}], {}, "Did you mean 'segment'"),
        ([TINY_SEGMENT_BLOCK | {"crop_size": 32}], {}, "not both"),
        ([TINY_SEGMENT_BLOCK | {"image_size": 36}], {}, "multiple of 8"),
        ([TINY_SEGMENT_BLOCK | {"data": "simulated-el"}], {}, "Did you mean 'simulated-elo'"),
        ([TINY_SEGMENT_BLOCK | {"model": "absent.py:Net"}], {}, "absent.py.*cannot be read"),
        ([TINY_SEGMENT_BLOCK], {"resources": {"hour": 1}}, "resources: unknown key 'hour'. Did you mean 'hours'"),
        ([TINY_SEGMENT_BLOCK], {"include": ["job.toml"]}, "includes itself"),
        ([{"kind": "segment"}], {"data": {"simulated-elo": "images"}}, "name of a simulator"),
        ([{"kind": "evaluate"}], {}, "needs parent"),
        ([TINY_SEGMENT_BLOCK | {"label": "a"}, {"kind": "ensemble", "parent": "a"}], {}, "two seeds"),
        ([GAN_BLOCK, TINY_SEGMENT_BLOCK | {"parent": "g", "data": "simulated-elo"}], {}, "same data"),
        ([GAN_BLOCK, TINY_SEGMENT_BLOCK | {"parent": "g", "train_images": 4}], {}, "same train_images"),
        ([TINY_SEGMENT_BLOCK], {"search": {"trials": 2, "space": {"width": [2]}}}, "width is fixed"),
        (
            [TINY_SEGMENT_BLOCK],
            {"search": {"trials": 2, "space": {"dropout": {"low": 0.1, "high": 1.5}}}},
            "dropout: should be less than 1",
        ),
        ([], {}, "has no runs"),
    ],
)
def test_invalid_job_raises_input_error_that_names_the_cause(tmp_path, blocks, job_keys, expected_message):
    with pytest.raises(InputError, match=expected_message):
        expand_run_ids(tmp_path, *blocks, **job_keys)

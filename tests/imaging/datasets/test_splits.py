"""Splits of directories with related images, class subdirectories and `group_pattern`."""

from collections import Counter, defaultdict

import numpy as np
import pytest

from porelab import InputError
from porelab.core.specs.base import DataSelection
from porelab.imaging.datasets import splits
from porelab.imaging.datasets.loading import open_dataset, read_pair_image, scan_dataset
from porelab.imaging.datasets.splits import OVERLAP_REASON, PATTERN_REASON, plan_splits
from tests.helpers import generate_spots, save_image
from tests.imaging.datasets.scenes import add_noise, generate_pores, generate_texture, rotate_image


def save_pair(root, name, image, mask):
    save_image(root / "images" / name, image)
    save_image(root / "masks" / name, mask)


def write_directories(root, names, image_count=10, clean_names=()):
    for directory_index, name in enumerate(names):
        for index in range(image_count):
            pair = generate_spots(100 * directory_index + index, is_clean=name in clean_names)
            save_pair(root, f"{name}/{index}.png", *pair)


def plan_directory(root, **settings):
    """Return the split of each image name, and the plan."""
    selection = DataSelection(**settings)
    scan = scan_dataset(root, None, selection)
    plan = plan_splits(scan.pairs, scan.records, selection, "data", read_pair_image)
    return {pair.name: split for pair, split in zip(scan.pairs, plan.splits, strict=True)}, plan


def collect_splits(split_by_name, get_key):
    splits_by_key = defaultdict(set)
    for name, split in split_by_name.items():
        splits_by_key[get_key(name)].add(split)
    return splits_by_key


def write_tiles(root, get_name, tile_count, seed=0):
    image, mask = generate_pores(seed, (160, 80 * tile_count + 80))
    for index in range(tile_count):
        window = np.s_[:, 80 * index : 80 * index + 160]
        save_pair(root, get_name(index), image[window], mask[window])


@pytest.mark.parametrize("name_format", ["{split}/f{seed}_png.rf.{copy:032x}.png", "{split}/{seed}-{copy}.png"])
def test_augmented_copies_of_held_out_images_are_excluded_and_named(tmp_path, name_format):
    for seed, split in enumerate(["train", "train", "val", "test"]):
        image, mask = generate_pores(seed)
        save_pair(tmp_path, name_format.format(split=split, seed=seed, copy=0), image, mask)
        copy = rotate_image(image[:, ::-1], 10), rotate_image(mask[:, ::-1].astype(np.uint8), 10) > 0
        save_pair(tmp_path, name_format.format(split="train", seed=seed, copy=1), *copy)
    expected_names = [name_format.format(split="train", seed=seed, copy=1) for seed in (2, 3)]
    assert open_dataset(str(tmp_path), None).excluded_by_reason == {OVERLAP_REASON: expected_names}
    assert not open_dataset(str(tmp_path), None, DataSelection(keep_overlaps=True)).excluded_by_reason


def test_roboflow_names_relate_images_whose_pixels_do_not(tmp_path):
    for seed, name in enumerate(["train/a", "train/b", "train/c", "val/d", "test/a"]):
        save_pair(tmp_path, f"{name}_jpg.rf.{seed:032x}.png", *generate_spots(seed))
    assert plan_directory(tmp_path)[1].excluded_by_reason == {OVERLAP_REASON: [f"train/a_jpg.rf.{0:032x}.png"]}


def test_only_tiles_that_overlap_a_later_split_are_excluded(tmp_path):
    given_splits = ["test", "val", "train", "train", "train", "val"]
    write_tiles(tmp_path, lambda index: f"{given_splits[index]}/t{index}.png", 6)
    _, plan = plan_directory(tmp_path)
    assert plan.excluded_by_reason == {OVERLAP_REASON: ["train/t4.png", "val/t1.png"]}


def test_tiles_of_one_scene_are_refused_with_the_fix(tmp_path):
    write_tiles(tmp_path, "t{}.png".format, 10)
    with pytest.raises(InputError, match="has 1 independent .* chained together.*keep_overlaps = true"):
        plan_directory(tmp_path)
    _, plan = plan_directory(tmp_path, keep_overlaps=True)
    assert Counter(plan.splits) == {"train": 8, "val": 1, "test": 1}
    assert any("inflates scores" in sentence for sentence in plan.explanations)


def test_repeated_exposures_form_one_group_per_scene(tmp_path):
    rng = np.random.default_rng(0)
    for index in range(30):
        scene_index, exposure = index % 10, index // 10
        mask = generate_pores(scene_index, (170, 170))[1]
        scene = np.where(mask, 20, generate_texture(scene_index, mask.shape))
        window = np.s_[2 * exposure :, 3 * exposure :]
        save_pair(tmp_path, f"{index:02}.png", add_noise((0.7 + 0.3 * exposure) * scene[window], 3, rng), mask[window])
    split_by_name, plan = plan_directory(tmp_path)
    assert plan.groups == [f"{index % 10:02}.png" for index in range(30)]
    assert [len(found) for found in collect_splits(split_by_name, lambda name: name[1]).values()] == [1] * 10
    assert "10 groups of 3" in plan.explanations[0]


def test_overlap_within_a_given_split_does_not_change_the_digest(tmp_path):
    write_directories(tmp_path, ["train", "val"], 3)
    write_tiles(tmp_path, "test/t{}.png".format, 2)
    assert plan_directory(tmp_path)[1].related_pairs == [(0, 1, "overlap")]
    digests = {open_dataset(str(tmp_path), None, DataSelection(keep_overlaps=keep)).digest for keep in (False, True)}
    assert len(digests) == 1


def test_relations_are_cached_until_an_image_changes(tmp_path, monkeypatch):
    root = tmp_path / "data"
    write_directories(root, ["train", "val", "test"], 3)
    digest = open_dataset(str(root), tmp_path / "cache").digest
    monkeypatch.setattr(splits, "find_relations", lambda *_: pytest.fail("searched again"))
    assert open_dataset(str(root), tmp_path / "cache").digest == digest
    monkeypatch.undo()
    save_pair(root, "train/0.png", *generate_spots(200))
    assert list(open_dataset(str(root), tmp_path / "cache").excluded_by_reason.values()) == [["train/0.png"]]


@pytest.mark.parametrize(
    ("names", "settings"),
    [
        (["clean", "gas", "keyhole", "unfused"], {}),
        (["clean", "Cracks", "LackOfFusion"], {}),
        (["0_good", "1_defect"], {}),
        (["class1", "class2"], {}),
        (["clean", "humping", "lunker"], {}),
        (["build1", "build2"], {"subdirectories": "classes"}),
    ],
)
def test_class_subdirectories_are_in_every_split(tmp_path, names, settings):
    write_directories(tmp_path, names, clean_names=["clean", "0_good"])
    split_by_name, plan = plan_directory(tmp_path, **settings)
    counts = Counter((name.partition("/")[0], split) for name, split in split_by_name.items())
    assert counts == {(name, split): 8 if split == "train" else 1 for name in names for split in splits.SPLITS}
    assert "are classes" in plan.explanations[0] and f"{names[0]} 1" in plan.explanations[-1]


@pytest.mark.parametrize(
    ("names", "settings"),
    [
        (["build1", "build2", "build3"], {}),
        (["A", "B", "C"], {}),
        (["2026-01-05", "2026-01-06", "P200"], {}),
        (["specimen_top", "specimen_middle", "specimen_bottom"], {}),
        (["crack_01", "crack_02", "pore_01"], {}),
        (["crack", "pore", "spatter"], {"subdirectories": "groups"}),
    ],
)
def test_group_subdirectories_are_held_out_whole(tmp_path, names, settings):
    write_directories(tmp_path, names, 3)
    split_by_name, plan = plan_directory(tmp_path, **settings)
    assert len({(name.partition("/")[0], split) for name, split in split_by_name.items()}) == 3
    assert set(plan.groups) == set(names) and set(plan.splits) == set(splits.SPLITS)


@pytest.mark.parametrize("names", [["alpha", "beta", "gamma"], ["0", "1", "2"], ["clean", "build1", "build2"]])
def test_ambiguous_subdirectories_are_refused_with_the_setting(tmp_path, names):
    write_directories(tmp_path, names, 3, clean_names=["0", "clean"])
    with pytest.raises(InputError, match='subdirectories = "groups".*subdirectories = "classes"'):
        plan_directory(tmp_path)


def test_builds_inside_class_subdirectories_stay_whole(tmp_path):
    names = [f"{name}/b{build}" for name in ("clean", "pore") for build in range(4)]
    write_directories(tmp_path, names, 2, clean_names=names[:4])
    split_by_name, _ = plan_directory(tmp_path)
    assert [len(found) for found in collect_splits(split_by_name, lambda name: name.split("/")[1]).values()] == [1] * 4


@pytest.mark.parametrize(("pattern", "group_format"), [(r"B\d+", "B{}"), (r"^B(\d+)_layer\d", "{}")])
def test_group_pattern_keeps_each_build_in_one_split(tmp_path, pattern, group_format):
    for seed in range(30):
        save_pair(tmp_path, f"B{seed // 3}_layer{seed % 3}.png", *generate_spots(seed))
    split_by_name, plan = plan_directory(tmp_path, group_pattern=pattern)
    assert plan.groups == [group_format.format(seed // 3) for seed in range(30)]
    assert len({(name[:2], split) for name, split in split_by_name.items()}) == 10
    assert Counter(plan.splits) == {"train": 24, "val": 3, "test": 3}


def test_group_pattern_excludes_training_images_of_a_held_out_build(tmp_path):
    for seed, name in enumerate(["train/B1_0", "train/B2_0", "val/B3_0", "test/B1_1"]):
        save_pair(tmp_path, f"{name}.png", *generate_spots(seed))
    _, plan = plan_directory(tmp_path, group_pattern=r"B\d")
    assert plan.excluded_by_reason == {PATTERN_REASON: ["train/B1_0.png"]}


@pytest.mark.parametrize(
    ("pattern", "expected_message"),
    [("B(", "not a regular expression"), (r"B\d", "matches no text in .* other.png"), ("x*", "matches no text")],
)
def test_invalid_group_pattern_is_an_input_error(tmp_path, pattern, expected_message):
    for seed, name in enumerate(["B1", "B2", "B3", "other"]):
        save_pair(tmp_path, f"{name}.png", *generate_spots(seed))
    with pytest.raises(InputError, match=expected_message):
        plan_directory(tmp_path, group_pattern=pattern)

"""YOLO's splits, clean images and invalid rows."""

import pytest

from porelab import InputError
from porelab.core.specs.base import DataSelection
from porelab.imaging.datasets.layouts import find_pairs, find_unread_files
from tests.imaging.datasets.layouts import exports
from tests.imaging.datasets.layouts.exports import list_pairs, read_labels, write_text

CLASS_MAP = exports.generate_class_map(0)


@pytest.mark.parametrize(
    ("directory_pattern", "split_names", "config"),
    [
        ("{split}/{kind}", ("train", "valid"), "train: ../train/images\nval: ../valid/images\ntest: ../test/images"),
        ("{kind}/{split}", ("train", "val"), "path: /content/pores\ntrain: images/train\nval: images/val\ntest:"),
        ("{kind}/{split}", ("b1", "b2"), "train: [C:\\data\\images\\b1]\nval: images/b2"),
        ("{kind}", ("", ""), "train: train.txt\nval: val.txt"),
    ],
)
def test_splits_follow_the_configuration(tmp_path, directory_pattern, split_names, config):
    for name, split in zip("ab", split_names, strict=True):
        directories = [directory_pattern.format(kind=kind, split=split) for kind in ("images", "labels")]
        exports.write_yolo(tmp_path, {name: CLASS_MAP}, *directories)
    write_text(tmp_path / "train.txt", "data/images/a.png")
    write_text(tmp_path / "val.txt", "./images/b.png")
    write_text(tmp_path / "data.yaml", f"{config}\nnames:\n  0: crack\n  1: pore")
    pairs = list_pairs(tmp_path)
    assert [(pair.name, pair.split) for pair in pairs] == [("train/a.png", "train"), ("val/b.png", "val")]
    assert pairs[1].class_names == exports.CLASS_NAMES


def test_a_validation_entry_that_repeats_the_training_entry_holds_nothing_out(tmp_path):
    exports.write_yolo(tmp_path, {"a": CLASS_MAP})
    write_text(tmp_path / "data.yaml", "train: images\nval: images\nnames: [crack, pore]")
    assert list_pairs(tmp_path)[0].split == "train"


def test_an_empty_or_absent_label_file_is_clean_but_a_split_without_labels_is_not_used(tmp_path):
    exports.write_yolo(
        tmp_path, {"a": CLASS_MAP, "b": 0 * CLASS_MAP, "c": 0 * CLASS_MAP}, "images/train", "labels/train"
    )
    write_text(tmp_path / "labels/train/b.txt", "")
    unlabeled_path = exports.write_image(tmp_path / "images/test/d.png", CLASS_MAP)
    assert [read_labels(pair).any() for pair in list_pairs(tmp_path)] == [True, False, False]
    assert find_unread_files(tmp_path, list_pairs(tmp_path)) == [unlabeled_path]


def test_a_text_file_from_a_microscope_is_no_label_file(tmp_path):
    exports.write_image(tmp_path / "a.tif", CLASS_MAP)
    write_text(tmp_path / "a.txt", "[SemImageFile]\nMagnification=500")
    assert find_pairs(tmp_path, DataSelection(sections=True))[1][0].mask_source == ()


@pytest.mark.parametrize(
    ("name", "row", "expected_message"),
    [
        ("a", "0 0.5 0.5 0.1 0.2", "a.txt has a bounding box"),
        ("b", "0 0.1 0.1 0.5 0.1 0.5 0.5 0.97", "b.txt .* three x y pairs"),
        ("b", "0 10 10 50 10 50 40", "b.txt .* fractions of the image size"),
        ("b", "2 0.1 0.1 0.5 0.1 0.5 0.5", "b.txt has the class id 2"),
        ("c", "0 0.1 0.1 0.5 0.1 0.5 0.5", "no image for .*c.txt"),
    ],
)
def test_an_invalid_row_is_refused_with_its_cause(tmp_path, name, row, expected_message):
    exports.write_yolo(tmp_path, {"a": CLASS_MAP, "b": 0 * CLASS_MAP})
    write_text(tmp_path / "labels" / f"{name}.txt", row)
    with pytest.raises(InputError, match=expected_message):
        list_pairs(tmp_path)

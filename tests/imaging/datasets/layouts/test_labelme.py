"""Labelme's shape types, special labels and pairing."""

import base64

import numpy as np
import pytest
from PIL import Image, ImageDraw

from porelab import InputError
from porelab.imaging.datasets.layouts import find_unread_files
from tests.helpers import save_image
from tests.imaging.datasets.layouts import exports
from tests.imaging.datasets.layouts.exports import SHAPE, list_pairs, read_labels, write_text

SQUARE = {"label": "pore", "shape_type": "rectangle", "points": [[0, 0], [9, 9]]}


def write_shapes(root, *shapes, name="a", **options):
    exports.write_image(root / f"{name}.png", np.zeros(SHAPE))
    return write_text(root / f"{name}.json", exports.build_labelme_document(shapes, **options))


@pytest.mark.parametrize(
    ("shape_type", "points", "method_name", "geometry", "options"),
    [
        ("polygon", [(30.6, 20.2), (80.1, 25.7), (41.5, 44.9)], "polygon", None, {"outline": 1}),
        (None, [(-4, 2), (20, 5), (11, 30)], "polygon", None, {"outline": 1}),
        ("oriented_rectangle", [(30, 20), (40, 30), (35, 35), (25, 25)], "polygon", None, {"outline": 1}),
        ("rectangle", [(50, 40), (30, 20)], "rectangle", (30, 20, 50, 40), {}),
        ("circle", [(40, 24), (49, 36)], "ellipse", (25, 9, 55, 39), {}),
        ("point", [(40, 24)], "ellipse", (35, 19, 45, 29), {}),
        ("line", [(20, 20), (60, 30)], "line", None, {"width": 10}),
        ("linestrip", [(20, 20), (40, 35), (60, 20)], "line", None, {"width": 10, "joint": "curve"}),
    ],
)
def test_each_shape_type_is_drawn_as_labelme_draws_it(tmp_path, shape_type, points, method_name, geometry, options):
    write_shapes(tmp_path, {"label": "pore", "shape_type": shape_type, "points": points})
    expected_mask = Image.new("L", SHAPE[::-1])
    getattr(ImageDraw.Draw(expected_mask), method_name)(geometry or points, fill=1, **options)
    np.testing.assert_array_equal(read_labels(list_pairs(tmp_path)[0]), expected_mask)


def test_a_mask_shape_is_pasted_at_its_offset_and_clipped(tmp_path):
    bitmap_path = save_image(tmp_path / "bitmap.png", np.tri(4, 6, dtype=np.uint8))
    encoded_png = base64.b64encode(bitmap_path.read_bytes()).decode()
    shape = {"label": "pore", "shape_type": "mask", "points": [[10, -1], [15, 2]], "mask": encoded_png}
    write_shapes(tmp_path / "data", shape)
    expected_labels = np.zeros(SHAPE)
    expected_labels[:3, 10:16] = np.tri(4, 6)[1:]
    np.testing.assert_array_equal(read_labels(list_pairs(tmp_path / "data")[0]), expected_labels)


def test_background_erases_and_ignore_has_its_own_value(tmp_path):
    hole = SQUARE | {"label": "_background_", "points": [[2, 2], [3, 3]]}
    write_shapes(tmp_path, SQUARE, hole, SQUARE | {"label": "__ignore__", "points": [[20, 20], [22, 22]]})
    (pair,) = list_pairs(tmp_path)
    labels = read_labels(pair)
    assert pair.class_names == {0: "background", 1: "pore", 255: "ignore"}
    assert [np.sum(labels == value) for value in (1, 255)] == [96, 9]


def test_class_values_agree_between_splits_and_a_stale_image_path_is_not_followed(tmp_path):
    write_shapes(tmp_path / "train", SQUARE)
    write_shapes(tmp_path / "train", SQUARE | {"label": "crack"}, name="b", image_path="a.png")
    write_shapes(tmp_path / "valid", SQUARE)
    actual_values = {pair.name: read_labels(pair).max() for pair in list_pairs(tmp_path)}
    assert actual_values == {"train/a.png": 2, "train/b.png": 1, "val/a.png": 2}


def test_an_image_without_a_json_file_is_named_and_not_counted_as_clean(tmp_path):
    write_shapes(tmp_path, SQUARE)
    write_shapes(tmp_path, name="b").unlink()
    assert [pair.name for pair in list_pairs(tmp_path)] == ["a.png"]
    assert find_unread_files(tmp_path, list_pairs(tmp_path)) == [tmp_path / "b.png"]


def test_mask_files_have_priority_and_the_json_files_are_named(tmp_path):
    annotation_path = write_shapes(tmp_path / "images", SQUARE)
    mask_path = save_image(tmp_path / "masks" / "a.png", np.zeros(SHAPE, bool))
    assert list_pairs(tmp_path)[0].mask_source == mask_path
    assert find_unread_files(tmp_path, list_pairs(tmp_path)) == [annotation_path]


@pytest.mark.parametrize(
    ("corrupt_files", "expected_message"),
    [
        (lambda root: write_shapes(root, SQUARE | {"shape_type": "cuboid"}), "a.json .* 'cuboid'"),
        (lambda root: write_shapes(root, SQUARE | {"shape_type": "polygon"}), "a.json .* has 2 points"),
        (lambda root: write_shapes(root, SQUARE, shape=(96, 144)), r"a.json states .* \(96, 144\)"),
        (lambda root: write_text(root / "a.json", '{"shapes": [{"la'), "a.json is not valid JSON"),
        (lambda root: (root / "a.png").unlink(), "no image for .*a.json"),
    ],
)
def test_an_invalid_annotation_is_refused_with_its_cause(tmp_path, corrupt_files, expected_message):
    write_shapes(tmp_path, SQUARE)
    corrupt_files(tmp_path)
    with pytest.raises(InputError, match=expected_message):
        read_labels(list_pairs(tmp_path)[0])


def test_a_pore_type_is_recognized_in_any_spelling(tmp_path):
    write_shapes(tmp_path, SQUARE | {"label": "Lack of Fusion"}, SQUARE | {"label": "lack-of-fusion"})
    assert list_pairs(tmp_path)[0].class_names == {0: "background", 1: "lack_of_fusion"}

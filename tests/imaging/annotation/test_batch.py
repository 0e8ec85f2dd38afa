"""The output directory of `porelab.annotate`."""

import numpy as np
import pytest
import tifffile

from porelab import InputError, annotate
from porelab.imaging.datasets.loading import open_dataset
from porelab.imaging.io.decoding import read_gray_image
from porelab.imaging.simulation.electron_optical import simulate_plate
from tests.helpers import save_image

TUNED_OVERRIDES = {"threshold_offset": 24, "erosions": 0, "dilations": 0}


def test_annotate_writes_a_dataset_that_excludes_rejected_images(tmp_path):
    input_directory, output_directory = tmp_path / "raw", tmp_path / "out"
    for index in range(6):
        save_image(input_directory / f"={index}.png", simulate_plate(index).image)
    save_image(input_directory / "powder.png", simulate_plate(0).image[:16, :16].repeat(8, 0).repeat(8, 1))
    (input_directory / "broken.png").write_text("not an image")
    result = annotate(input_directory, output_directory, TUNED_OVERRIDES)
    assert (result.images, result.images_without_coupons) == (7, ["powder.png"])
    assert "broken.png" in result.problems[0]

    review_path = output_directory / "review.csv"
    assert "\n=" not in review_path.read_text(), "no name starts a formula"
    review_path.write_text(review_path.read_text().replace("=2.png,yes", "=2.png,No"))
    annotate(input_directory, output_directory, TUNED_OVERRIDES | {"min_area": 8})
    actual_names = {sample.name for sample in open_dataset(str(output_directory), None).samples}
    assert actual_names == {f"={index}.png" for index in (0, 1, 3, 4, 5)}

    review_path.write_text(review_path.read_text().replace("=2.png", "=22.png"))
    with pytest.raises(InputError, match="rejects '=22.png', which matches no image"):
        open_dataset(str(output_directory), None)


def test_annotate_does_not_overwrite_masks_from_another_source(tmp_path):
    save_image(tmp_path / "raw" / "a.png", simulate_plate(0).image)
    save_image(tmp_path / "out" / "masks" / "a.png", simulate_plate(0).pore_mask)
    with pytest.raises(InputError, match="did not make"):
        annotate(tmp_path / "raw", tmp_path / "out")


def test_annotate_uses_the_pixel_size_of_each_file(tmp_path):
    image = simulate_plate(0).image[:400]
    save_image(tmp_path / "a.png", image)
    annotate(tmp_path / "a.png", tmp_path / "expected", TUNED_OVERRIDES | {"pixel_size_um": 25})
    expected = read_gray_image(tmp_path / "expected" / "masks" / "a.png")[0] > 0
    tifffile.imwrite(
        tmp_path / "a.tif", image.repeat(2, 1), imagej=True, resolution=(1 / 12.5, 1 / 25), metadata={"unit": "um"}
    )
    assert not annotate(tmp_path / "a.tif", tmp_path / "out", TUNED_OVERRIDES).warnings
    actual = read_gray_image(tmp_path / "out" / "masks" / "a.png")[0][:, ::2] > 0
    assert np.count_nonzero(actual & expected) > 0.7 * np.count_nonzero(actual | expected) > 0
    result = annotate(tmp_path / "a.tif", tmp_path / "other", {"pixel_size_um": 50})
    assert "a.tif (12.5 µm in its ImageJ metadata)" in result.warnings[0]

"""Pixel sizes in the metadata of each format."""

import nibabel
import nrrd
import numpy as np
import pytest
import tifffile

from porelab.imaging.io.decoding import read_page_headers

IMAGE = np.zeros((8, 2048), np.uint8)


def build_text_tag(code, *lines):
    return {"extratags": [(code, "s", 0, "\r\n".join(lines).encode("latin-1"), True)], "metadata": None}


def read_pixel_lengths(path):
    pixel_size = read_page_headers(path)[-1].pixel_size
    return pixel_size and (pixel_size.width_um, pixel_size.height_um)


RECTANGULAR_ENCODERS = {
    "ImageJ micron": lambda x, y: {"imagej": True, "resolution": (1 / x, 1 / y), "metadata": {"unit": "micron"}},
    "ImageJ escaped": lambda x, y: {"imagej": True, "resolution": (1 / x, 1 / y), "metadata": {"unit": "\\u00B5m"}},
    "ImageJ mixed units": lambda x, y: {
        "imagej": True,
        "resolution": (1e3 / x, 1 / y),
        "metadata": {"unit": "mm", "yunit": "um"},
    },
    "OME": lambda x, y: {"ome": True, "metadata": {"PhysicalSizeX": x, "PhysicalSizeY": y}},
    "OME nm": lambda x, y: {
        "ome": True,
        "metadata": {"PhysicalSizeX": 1e3 * x, "PhysicalSizeXUnit": "nm", "PhysicalSizeY": y},
    },
    "FEI": lambda x, y: build_text_tag(34682, "[Scan]", f"PixelWidth={x / 1e6}", f"PixelHeight={y / 1e6}"),
    "pixels per cm": lambda x, y: {"resolution": (1e4 / x, 1e4 / y), "resolutionunit": "CENTIMETER"},
}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("encoding", RECTANGULAR_ENCODERS)
def test_every_slice_of_a_tiff_has_the_planted_pixel_size(tmp_path, encoding, seed):
    expected = tuple(np.random.default_rng(seed).uniform(0.05, 20, 2).tolist())
    tifffile.imwrite(tmp_path / "a.tif", np.stack([IMAGE] * 2), **RECTANGULAR_ENCODERS[encoding](*expected))
    assert read_pixel_lengths(tmp_path / "a.tif") == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    "lines",
    [
        ["AP_IMAGE_PIXEL_SIZE", "Image Pixel Size = 250.0 nm"],
        ["AP_IMAGE_PIXEL_SIZE", "Image Pixel Size = 0.25 \N{MICRO SIGN}m"],
        ["AP_WIDTH", "Width = 512.0 \N{MICRO SIGN}m"],
        [],
    ],
)
def test_zeiss_pixel_size_is_that_of_the_stored_image(tmp_path, lines):
    options = build_text_tag(34118, "0", "AP_PIXEL_SIZE", "Pixel Size = 500.0 nm", *lines)
    tifffile.imwrite(tmp_path / "a.tif", IMAGE, **options)
    assert read_pixel_lengths(tmp_path / "a.tif") == (0.25, 0.25)


@pytest.mark.parametrize(
    "options",
    [
        {},
        *({"resolution": (dpi, dpi), "resolutionunit": "INCH"} for dpi in (1, 72, 96, 256, 300, 1200, 9600)),
        *({"resolution": (count, count), "resolutionunit": "CENTIMETER"} for count in (1, 28.35, 118.11, 472.44)),
        {"imagej": True, "resolution": (1200, 1200), "metadata": {"unit": "inch"}},
        {"imagej": True, "resolution": (37.795, 37.795), "metadata": {"unit": "cm"}},
        {"imagej": True, "resolution": (4, 4), "metadata": {"unit": "pixel"}},
        {"ome": True, "metadata": {"PhysicalSizeX": 352.778, "PhysicalSizeY": 352.778}},
    ],
)
def test_screen_and_printer_resolutions_are_not_a_calibration(tmp_path, options):
    tifffile.imwrite(tmp_path / "a.tif", IMAGE, **options)
    assert read_pixel_lengths(tmp_path / "a.tif") is None


def test_each_ome_series_has_its_own_pixel_size(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as writer:
        for length_um in (2, 3):
            writer.write(IMAGE, metadata={"PhysicalSizeX": length_um, "PhysicalSizeY": length_um})
    assert [header.pixel_size.width_um for header in read_page_headers(tmp_path / "a.ome.tif")] == [2, 3]


def test_orientation_swaps_the_pixel_width_and_height(tmp_path):
    options = RECTANGULAR_ENCODERS["ImageJ micron"](2, 4)
    tifffile.imwrite(tmp_path / "a.tif", IMAGE, extratags=[(274, "H", 1, 6, True)], **options)
    assert read_pixel_lengths(tmp_path / "a.tif") == (4, 2)


@pytest.mark.parametrize(("unit", "expected"), [("mm", (20, 30)), ("micron", (0.02, 0.03)), ("unknown", None)])
def test_volume_spacing_is_a_calibration_only_with_a_unit(tmp_path, unit, expected):
    volume, directions = np.zeros((6, 5, 2), np.uint8), np.diag([-0.02, 0.03, 0.1, 1])
    image = nibabel.Nifti1Image(volume, directions)
    image.header.set_xyzt_units(unit)
    image.to_filename(tmp_path / "a.nii")
    nrrd.write(str(tmp_path / "a.nrrd"), volume, {"space directions": directions[:3, :3], "space units": [unit] * 3})
    nrrd.write(str(tmp_path / "b.nrrd"), volume, {"spacings": [0.02, 0.03, 0.1], "units": [unit] * 3})
    assert [read_pixel_lengths(path) for path in tmp_path.iterdir()] == [expected] * 3

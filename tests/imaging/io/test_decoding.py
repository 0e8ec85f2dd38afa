"""One planted image, written in each encoding and read back."""

import sys

import imagecodecs
import nibabel
import nrrd
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from porelab import InputError
from porelab.imaging.io.decoding import decode_image, read_gray_image, read_page_headers
from porelab.imaging.io.page_conversion import convert_to_page

GRAY_RAMP = np.tile(np.arange(256, dtype=np.uint16), (3, 1))


def generate_image(seed, page_count=None):
    rng = np.random.default_rng(seed)
    shape = (4 * rng.integers(8, 12), 4 * rng.integers(13, 20))
    return rng.integers(0, 256, shape if page_count is None else (page_count, *shape), np.uint8)


def read_all_pages(path):
    return np.stack([decode_image(path, index).array for index in range(len(read_page_headers(path)))])


def convert_to_16_bit(image):
    return image.astype(np.uint16) * 257


TIFF_ENCODERS = {
    "min-is-white 8-bit": lambda image: (255 - image, {"photometric": "miniswhite"}),
    "min-is-white 16-bit": lambda image: (~convert_to_16_bit(image), {"photometric": "miniswhite"}),
    "min-is-white float": lambda image: (1 - image / 255, {"photometric": "miniswhite"}),
    "big-endian": lambda image: (convert_to_16_bit(image), {"byteorder": ">"}),
    "BigTIFF with tiles": lambda image: (image, {"bigtiff": True, "tile": (16, 16), "compression": "zstd"}),
    "LZW with predictor": lambda image: (convert_to_16_bit(image), {"compression": "lzw", "predictor": True}),
    "int32": lambda image: (image.astype(np.int32) * 257, {}),
    "float32": lambda image: (image / np.float32(255), {}),
    "float64": lambda image: (image / 255, {}),
    "8-bit palette entries": lambda image: (image, {"colormap": GRAY_RAMP}),
    "inverted palette": lambda image: (255 - image, {"colormap": GRAY_RAMP[:, ::-1] * 257}),
    "planar RGB": lambda image: (np.stack([image] * 3), {"photometric": "rgb", "planarconfig": "separate"}),
    "planar 16-bit RGB": lambda image: (
        np.stack([convert_to_16_bit(image)] * 3),
        {"photometric": "rgb", "planarconfig": "separate"},
    ),
    "float RGB": lambda image: (np.dstack([image / 255] * 3), {"photometric": "rgb"}),
    "RGB with padding": lambda image: (
        np.dstack([image, image, image, 0 * image]),
        {"photometric": "rgb", "extrasamples": ["unspecified"]},
    ),
    "gray with alpha": lambda image: (
        np.dstack([image, np.full_like(image, 255)]),
        {"photometric": "minisblack", "extrasamples": ["unassalpha"]},
    ),
    "CMYK": lambda image: (np.dstack([0 * image] * 3 + [255 - image]), {"photometric": "separated"}),
}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("encoding", TIFF_ENCODERS)
def test_every_tiff_encoding_gives_the_planted_gray_levels(tmp_path, encoding, seed):
    expected = generate_image(seed)
    samples, options = TIFF_ENCODERS[encoding](expected)
    tifffile.imwrite(tmp_path / "a.tif", samples, **options)
    page = convert_to_page(decode_image(tmp_path / "a.tif"))
    np.testing.assert_array_equal(page.gray, expected if page.gray.itemsize == 1 else convert_to_16_bit(expected))
    assert page.annotation_mask is None


@pytest.mark.parametrize(("bit_depth", "scale"), [(1, 255), (2, 85), (4, 17), (12, 1)])
def test_min_is_white_is_resolved_at_packed_bit_depths(tmp_path, bit_depth, scale):
    white_level = 2**bit_depth - 1
    expected = generate_image(0).astype(np.uint16) * 16 % (white_level + 2) % (white_level + 1)
    samples = (white_level - expected).astype({1: bool, 12: np.uint16}.get(bit_depth, np.uint8))
    tifffile.imwrite(tmp_path / "a.tif", samples, photometric="miniswhite", bitspersample=bit_depth)
    np.testing.assert_array_equal(read_gray_image(tmp_path / "a.tif")[0], expected * scale)


@pytest.mark.parametrize(
    ("mode", "compression"),
    [("RGB", "jpeg"), ("YCbCr", "jpeg"), ("YCbCr", None), ("L", "jpeg"), ("1", "group4"), ("P", "tiff_lzw")],
)
def test_tiff_from_pillow_has_the_gray_levels_that_pillow_reads(tmp_path, mode, compression):
    colors = Image.fromarray(np.dstack(generate_image(0, 3)))
    colors.convert(mode).save(tmp_path / "a.tif", compression=compression)
    with Image.open(tmp_path / "a.tif") as image:
        expected = np.asarray(image.convert("L"), int)
    # Uncompressed YCbCr is rounded once more, in its conversion to RGB.
    tolerance = 1 if compression is None else 0
    np.testing.assert_allclose(read_gray_image(tmp_path / "a.tif")[0], expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("compression", ["tiff_ccitt", "group3", "group4"])
def test_fax_compression_gives_the_planted_mask(tmp_path, compression):
    rng = np.random.default_rng(0)
    for index in range(10):
        expected = rng.random(rng.integers(2, 30, 2)) < rng.random()
        Image.fromarray(expected).save(tmp_path / f"{index}.tif", compression=compression, strip_size=16)
        np.testing.assert_array_equal(decode_image(tmp_path / f"{index}.tif").array, expected)


@pytest.mark.parametrize("channel_count", [2, 3, 4])
def test_12_bit_png_with_color_or_alpha_keeps_256_levels(tmp_path, channel_count):
    expected = generate_image(0)
    channels = [np.rint(expected * (4095 / 255)).astype(np.uint16)] * channel_count
    if channel_count != 3:
        channels[-1] = np.full(expected.shape, 65535, np.uint16)
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(np.dstack(channels)))
    page = convert_to_page(decode_image(tmp_path / "a.png"))
    np.testing.assert_array_equal(page.gray, expected)
    assert page.annotation_mask is None


def test_transparent_palette_entry_is_excluded(tmp_path):
    indices = generate_image(0) % 3
    image = Image.fromarray(indices)
    image.putpalette([0, 0, 0, 90, 90, 90, 200, 200, 200])
    image.save(tmp_path / "a.png", transparency=1)
    np.testing.assert_array_equal(convert_to_page(decode_image(tmp_path / "a.png")).annotation_mask, indices == 1)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_is_applied_as_exif_defines_it(tmp_path, suffix, orientation):
    image, path = Image.fromarray(generate_image(0)), tmp_path / f"a{suffix}"
    image.getexif()[274] = orientation
    image.save(path, exif=image.getexif())
    gray, actual_orientation = read_gray_image(path)
    np.testing.assert_array_equal(gray, ImageOps.exif_transpose(image))
    assert actual_orientation == orientation


@pytest.mark.parametrize("layout", ["flagged", "unflagged", "preview first", "SubIFDs", "image in SubIFD"])
def test_pyramid_levels_and_previews_are_not_pages(tmp_path, layout):
    expected = generate_image(0).repeat(4, 0).repeat(4, 1)
    half, quarter = expected[::2, ::2], expected[::4, ::4]
    reduced = {"subfiletype": 1}
    pages = {
        "flagged": [(expected, {}), (half, reduced), (quarter, reduced)],
        "unflagged": [(expected, {}), (half, {}), (quarter, {})],
        "preview first": [(quarter, reduced), (expected, {})],
        "SubIFDs": [(expected, {"subifds": 1}), (half, reduced)],
        "image in SubIFD": [(quarter, reduced | {"subifds": 1}), (expected, {})],
    }[layout]
    with tifffile.TiffWriter(tmp_path / "a.tif") as writer:
        for samples, options in pages:
            writer.write(samples, metadata=None, **options)
    np.testing.assert_array_equal(decode_image(tmp_path / "a.tif").array, expected)


def test_different_image_of_half_the_size_is_a_page(tmp_path):
    first, second = generate_image(0, 2)
    for samples in (first, second[::2, ::2]):
        tifffile.imwrite(tmp_path / "a.tif", samples, metadata=None, append="force")
    assert [header.shape for header in read_page_headers(tmp_path / "a.tif")] == [first.shape, second[::2, ::2].shape]


@pytest.mark.parametrize(
    ("options", "expected_channels"),
    [
        ({"imagej": True, "metadata": {"axes": "ZCYX"}}, ["1", "2"] * 2),
        ({"imagej": True, "truncate": True, "byteorder": ">", "metadata": {"axes": "ZCYX"}}, ["1", "2"] * 2),
        ({"ome": True, "metadata": {"axes": "ZCYX", "Channel": {"Name": ["BSE", "SE"]}}}, ["BSE", "SE"] * 2),
        ({"ome": True, "metadata": {"axes": "CZYX"}}, ["1", "1", "2", "2"]),
        ({"photometric": "minisblack", "planarconfig": "separate"}, ["1", "2"] * 2),
        ({"photometric": "minisblack"}, [None] * 4),
    ],
)
def test_stack_gives_each_slice_and_names_its_channel(tmp_path, options, expected_channels):
    expected = generate_image(0, 4).astype(np.uint16) * 9
    tifffile.imwrite(tmp_path / "a.tif", expected.reshape(2, 2, *expected.shape[1:]), **options)
    assert [header.channel for header in read_page_headers(tmp_path / "a.tif")] == expected_channels
    np.testing.assert_array_equal(read_all_pages(tmp_path / "a.tif"), expected)


@pytest.mark.parametrize("options", [{}, {"imagej": True}, {"imagej": True, "truncate": True}, {"compression": "lzw"}])
def test_truncated_stack_is_rejected(tmp_path, options):
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, generate_image(0, 6), **options)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(InputError, match="a.tif cannot be read as an image"):
        read_all_pages(path)


@pytest.mark.parametrize("file_name", ["a.nii", "a.nii.gz", "a.nrrd", "a.nhdr"])
@pytest.mark.parametrize("page_count", [1, 3])
def test_volume_gives_each_slice(tmp_path, file_name, page_count):
    expected, path = generate_image(0, page_count).astype(np.int16) - 100, tmp_path / file_name
    if ".nii" in file_name:
        nibabel.Nifti1Image(expected.T, np.eye(4)).to_filename(path)
    else:
        nrrd.write(str(path), expected.T)
    np.testing.assert_array_equal(read_all_pages(path), expected)


def test_nifti_slope_and_intercept_are_applied(tmp_path):
    stored = generate_image(0)
    image = nibabel.Nifti1Image(stored.T, np.eye(4))
    image.header.set_slope_inter(4, -1000)
    image.to_filename(tmp_path / "a.nii")
    np.testing.assert_array_equal(decode_image(tmp_path / "a.nii").array, 4.0 * stored - 1000)


def test_nrrd_color_axis_is_not_a_spatial_axis(tmp_path):
    expected = np.dstack(generate_image(0, 3))
    nrrd.write(str(tmp_path / "a.nrrd"), expected.T, {"kinds": ["RGB-color", "domain", "domain"]})
    np.testing.assert_array_equal(decode_image(tmp_path / "a.nrrd").array, expected)


def test_volume_without_the_extra_is_named_with_the_install_command(tmp_path, monkeypatch):
    nrrd.write(str(tmp_path / "a.nrrd"), generate_image(0))
    monkeypatch.setitem(sys.modules, "nrrd", None)
    with pytest.raises(InputError, match=r"a.nrrd was not read.*pip install '.\[volumes\]'"):
        decode_image(tmp_path / "a.nrrd")

"""The search for copies, overlapping tiles and repeated exposures, on images in memory."""

import cv2
import numpy as np
import pytest

from porelab.imaging.datasets.duplicates import compute_fingerprint
from porelab.imaging.datasets.leakage import whole_frames
from porelab.imaging.datasets.leakage.disjoint_sets import DisjointSets
from porelab.imaging.datasets.leakage.relations import MAX_FAILURES_PER_IMAGE, IndexedImage, find_relations
from porelab.imaging.simulation.electron_optical import simulate_plate
from tests.imaging.datasets.scenes import add_noise, generate_pores, generate_texture, rotate_image


def find_edges(images, splits=None, read_image=None):
    entries = [
        IndexedImage(f"{index}.png", str(index), compute_fingerprint(image), splits and splits[index], has_defect=True)
        for index, image in enumerate(images)
    ]
    return [(first, second) for first, second, _ in find_relations(entries, read_image or images.__getitem__)]


def encode_jpeg(image, quality=70):
    return cv2.imdecode(cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, quality])[1], cv2.IMREAD_GRAYSCALE)


TRANSFORMS = {
    "flipped": lambda image, rng: image[::-1],
    "rotated": lambda image, rng: rotate_image(image, rng.uniform(5, 355)),
    "mirrored and rotated": lambda image, rng: rotate_image(image[:, ::-1], rng.uniform(5, 355)),
    "stretched": lambda image, rng: cv2.resize(image, (400, 300)),
    "cropped and enlarged": lambda image, rng: cv2.resize(image[20:220, 50:250], (320, 320)),
    "cropped and reduced": lambda image, rng: cv2.resize(image[10:, 10:], (150, 150), interpolation=cv2.INTER_AREA),
    "re-toned": lambda image, rng: (255 * (image[5:, 9:] / 255) ** 0.6).astype(np.uint8),
    "16-bit": lambda image, rng: image[5:, 9:].astype(np.uint16) * 16 + 1000,
    "float": lambda image, rng: image[5:, 9:] / 255,
    "noisy": lambda image, rng: add_noise(image[5:, 9:], 6, rng),
    "re-encoded": lambda image, rng: encode_jpeg(image[5:, 9:]),
}


@pytest.mark.parametrize("generate_image", [generate_texture, lambda seed: generate_pores(seed)[0]])
@pytest.mark.parametrize("transform_name", TRANSFORMS)
def test_find_relations_finds_each_copy_and_nothing_else(generate_image, transform_name):
    rng = np.random.default_rng(0)
    sources = [generate_image(seed) for seed in range(4)]
    copies = [TRANSFORMS[transform_name](source, rng) for source in sources]
    assert find_edges(sources + copies) == [(index, index + 4) for index in range(4)]


def test_find_relations_finds_exposures_that_share_their_pores_but_no_noise():
    rng = np.random.default_rng(0)
    scenes = [np.where(generate_pores(seed)[1], 30, 180) for seed in range(4)]
    images = [add_noise(gain * scene[crop:, crop:], 4, rng) for gain, crop in ((1, 0), (0.6, 7)) for scene in scenes]
    assert find_edges(images) == [(index, index + 4) for index in range(4)]


@pytest.mark.parametrize(
    ("size_px", "overlap_px", "encode"),
    [(256, 128, encode_jpeg), (256, 48, encode_jpeg), (512, 16, np.copy), (64, 8, np.copy), (256, 0, np.copy)],
)
def test_find_relations_finds_neighboring_tiles_only_if_they_overlap(size_px, overlap_px, encode):
    stride = size_px - overlap_px
    scene = generate_texture(0, (size_px + stride, size_px + stride))
    tiles = [encode(scene[y : y + size_px, x : x + size_px]) for y, x in ((0, 0), (0, stride), (stride, 0))]
    edges = set(find_edges(tiles, splits=["test", "train", "train"]))
    assert edges - {(1, 2)} == ({(0, 1), (0, 2)} if overlap_px else set())


def test_find_relations_connects_many_copies_of_one_scene():
    source = generate_texture(0)
    images = [rotate_image(source, 11 * index + 3) for index in range(30)]
    groups = DisjointSets(30, find_edges(images))
    assert {groups.find_root(index) for index in range(30)} == {0}


def generate_hatched_layer(seed):
    rows, columns = np.indices((256, 256))
    hatching = 40 * np.sign(np.sin(0.5 * columns + 0.2 * rows)) + 20 * np.sin(0.7 * rows)
    return add_noise(128 + hatching - 60 * generate_pores(seed)[1], 25, np.random.default_rng(seed))


def generate_coupon_layer(seed):
    rows, columns = np.indices((256, 256))
    is_coupon = np.hypot(rows % 64 - 32, columns % 64 - 32) < 14 + rows // 64 * 3 + columns // 64 * 2
    rng = np.random.default_rng(seed)
    layer = np.where(is_coupon, 180, 70).astype(np.uint8)
    for y, x in rng.integers(0, 4, (2, 2)) * 64 + rng.integers(22, 42, (2, 2)):
        cv2.circle(layer, (int(x), int(y)), 2, 90, -1)
    return add_noise(layer, 4, rng)


def generate_image_with_data_bar(seed):
    image = generate_pores(seed)[0]
    image[-40:], image[-60:-54, 170:240] = 20, 255
    return cv2.putText(image, "15 kV WD 9.8 mm SE2", (4, 242), cv2.FONT_HERSHEY_SIMPLEX, 0.6, 255)


def generate_image_with_machine_part(seed):
    return np.hstack([generate_texture(99)[:, :100], generate_texture(seed)[:, 100:]])


@pytest.mark.parametrize(
    "generate_image",
    [
        generate_hatched_layer,
        generate_coupon_layer,
        generate_image_with_data_bar,
        generate_image_with_machine_part,
        lambda seed: simulate_plate(seed).image,
        lambda seed: rotate_image(generate_pores(seed)[0], 30),
    ],
)
def test_find_relations_ignores_a_common_texture_layout_or_overlay(generate_image):
    assert find_edges([generate_image(seed) for seed in range(8)]) == []


def test_find_relations_finds_a_copy_among_data_bars_and_reads_each_image_a_bounded_number_of_times():
    images = [generate_image_with_data_bar(seed) for seed in range(40)]
    images.append(rotate_image(images[7], 20))
    read_indices = []

    def read_image(index):
        read_indices.append(index)
        return images[index]

    assert find_edges(images, read_image=read_image) == [(7, 40)]
    assert len(read_indices) <= 2 * MAX_FAILURES_PER_IMAGE * len(images)


def test_find_relations_accepts_degenerate_images():
    shapes = [(1, 1), (1, 500), (3, 9000), (24, 24), (300, 300)]
    images = [np.full(shape, index, np.uint8) for index, shape in enumerate(shapes)]
    assert find_edges([*images, np.full((64, 64), np.nan), generate_texture(0, (24, 700))]) == []


def test_find_duplicates_finds_copies_across_blocks(monkeypatch):
    monkeypatch.setattr(whole_frames, "BLOCK_SIZE", 32)
    sources = [generate_texture(seed, (48, 48)) for seed in range(100)]
    images = sources + [encode_jpeg(np.rot90(source), 95) for source in sources]
    signs = [whole_frames.compute_frame_signs(image) for image in images]
    assert whole_frames.find_duplicates(signs) == [(index, index + 100) for index in range(100)]

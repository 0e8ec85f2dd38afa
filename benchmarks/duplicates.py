"""Detection rates, false matches and speed of the search for related images.

Usage: python benchmarks/duplicates.py detection|false-matches DATA_DIRECTORY
       python benchmarks/duplicates.py speed|scaling IMAGE_COUNT

DATA_DIRECTORY contains deepcrack/, dagm/ and neu-seg/. The thresholds were chosen on their training images and on
simulated plates 1000 to 1199, so this script uses the test images and other plates. Only the false matches on DAGM
include training images.
"""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from porelab.imaging.datasets.duplicates import compute_fingerprint, parse_fingerprint
from porelab.imaging.datasets.leakage.candidates import find_candidates
from porelab.imaging.datasets.leakage.disjoint_sets import DisjointSets
from porelab.imaging.datasets.leakage.relations import IndexedImage, find_relations
from porelab.imaging.datasets.leakage.seams import find_seams
from porelab.imaging.datasets.leakage.whole_frames import find_duplicates
from porelab.imaging.simulation.electron_optical import simulate_plate
from porelab.imaging.types import Pixels

Generator = np.random.Generator
SOURCE_COUNT = 60


def rotate_image(image: Pixels, rng: Generator) -> Pixels:
    """Rotate `image` by any angle, with black corners."""
    height, width = image.shape
    matrix = cv2.getRotationMatrix2D((width / 2, height / 2), rng.uniform(0, 360), 1)
    return cv2.warpAffine(image, matrix, (width, height))


def rescale_image(image: Pixels, rng: Generator) -> Pixels:
    """Rescale `image` by a factor of 0.5 to 1.5."""
    factor = rng.uniform(0.5, 1.5)
    return cv2.resize(image, None, fx=factor, fy=factor, interpolation=cv2.INTER_AREA)


def crop_image(image: Pixels, rng: Generator) -> Pixels:
    """Crop `image` to 60% to 90% of its sides, and enlarge the crop to the original size."""
    height, width = (np.array(image.shape) * rng.uniform(0.6, 0.9)).astype(int)
    top, left = rng.integers(image.shape[0] - height), rng.integers(image.shape[1] - width)
    return cv2.resize(image[top : top + height, left : left + width], image.shape[::-1])


def adjust_tone(image: Pixels, rng: Generator) -> Pixels:
    """Apply a gamma of 0.6 to 1.6 and a gain of 0.7 to 1.2 to `image`."""
    levels = 255 * rng.uniform(0.7, 1.2) * (image / 255) ** rng.uniform(0.6, 1.6)
    return levels.clip(0, 255).astype(np.uint8)


def add_noise(image: Pixels, rng: Generator) -> Pixels:
    """Add Gaussian noise with a sigma of 2 to 8 levels to `image`."""
    return rng.normal(image, rng.uniform(2, 8)).clip(0, 255).astype(np.uint8)


def encode_jpeg(image: Pixels, rng: Generator) -> Pixels:
    """Re-encode `image` at a JPEG quality of 50 to 90."""
    _, content = cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(50, 91))])
    return np.asarray(cv2.imdecode(content, cv2.IMREAD_GRAYSCALE))


def flip_image(image: Pixels, rng: Generator) -> Pixels:
    """Flip `image` along a random axis."""
    return np.flip(image, int(rng.integers(2))).copy()


def make_copy(
    transforms: Sequence[Callable[[Pixels, Generator], Pixels]], image: Pixels, rng: Generator
) -> list[Pixels]:
    """Return `image`, and a copy with all `transforms` applied."""
    copy = image
    for transform in transforms:
        copy = transform(copy, rng)
    return [image, copy]


def make_tiles(overlap_fraction: float, image: Pixels, rng: Generator) -> list[Pixels]:
    """Return two JPEG tiles of `image` that share `overlap_fraction` of their width."""
    width = int(image.shape[1] / (2 - overlap_fraction))
    return [encode_jpeg(image[:, :width], rng), encode_jpeg(image[:, -width:], rng)]


PAIR_FACTORIES = {
    "flipped": partial(make_copy, [flip_image]),
    "rotated": partial(make_copy, [rotate_image]),
    "rescaled": partial(make_copy, [rescale_image]),
    "cropped": partial(make_copy, [crop_image]),
    "re-toned": partial(make_copy, [adjust_tone]),
    "noisy": partial(make_copy, [add_noise]),
    "re-encoded": partial(make_copy, [encode_jpeg]),
    "all at once": partial(make_copy, [flip_image, crop_image, rotate_image, adjust_tone, add_noise, encode_jpeg]),
    "tiles, 50%": partial(make_tiles, 0.5),
    "tiles, 25%": partial(make_tiles, 0.25),
    "tiles, 12%": partial(make_tiles, 0.125),
}


def add_data_bar(image: Pixels) -> Pixels:
    """Return `image` with the same data bar and scale bar as every other."""
    marked = image.copy()
    marked[-36:] = 0
    marked[-56:-50, -90:-20] = 255
    return cv2.putText(marked, "15 kV  WD 9.8 mm  SE2", (4, len(image) - 12), cv2.FONT_HERSHEY_SIMPLEX, 0.55, (255,))


def index_image(index: int, image: Pixels) -> IndexedImage:
    """Return the entry of a defective training image."""
    return IndexedImage(f"{index}.png", str(index), compute_fingerprint(image), split=None, has_defect=True)


def find_edges(images: Sequence[Pixels]) -> list[tuple[int, int]]:
    """Return the index pairs of the related `images`."""
    entries = [index_image(index, image) for index, image in enumerate(images)]
    return [(first, second) for first, second, _ in find_relations(entries, images.__getitem__)]


def read_images(directory: Path, limit: int | None = None) -> list[Pixels]:
    """Return the images in `directory`, or `limit` evenly spaced ones."""
    paths = sorted(path for path in directory.iterdir() if path.suffix.lower() in (".png", ".jpg"))
    paths = paths[:: len(paths) // limit][:limit] if limit else paths
    return [np.asarray(cv2.imread(str(path), cv2.IMREAD_GRAYSCALE)) for path in paths]


def benchmark_detection(data_directory: Path) -> None:
    """Print for each transform how many of `SOURCE_COUNT` real images share a group with their counterpart."""
    for name in ("deepcrack/test_img", "neu-seg/test/images"):
        sources = read_images(data_directory / name, SOURCE_COUNT)
        for transform_name, make_pair in PAIR_FACTORIES.items():
            rng = np.random.default_rng(0)
            images = [image for source in sources for image in make_pair(source, rng)]
            groups = DisjointSets(len(images), find_edges(images))
            found_count = sum(groups.find_root(i) == groups.find_root(i + 1) for i in range(0, len(images), 2))
            print(f"{name}, {transform_name}: {found_count} of {len(sources)}", flush=True)


def benchmark_false_matches(data_directory: Path) -> None:
    """Print the number of matches in sets of images that are all different."""
    plates = [simulate_plate(index).image for index in range(426)]
    textures = [image for split in ("Train", "Test") for image in read_images(data_directory / "dagm/Class8" / split)]
    for name, images in (("simulated plates", plates), ("DAGM class 8", textures)):
        marked_count = len(find_edges([add_data_bar(image) for image in images]))
        print(f"{name}, {len(images)} images: {len(find_edges(images))} matches, {marked_count} with one data bar")


@contextmanager
def measure_stage(name: str) -> Iterator[None]:
    """Print the wall and CPU seconds of the block."""
    wall_start, cpu_start = time.perf_counter(), time.process_time()
    yield
    print(f"{name}: {time.perf_counter() - wall_start:.1f} s, {time.process_time() - cpu_start:.1f} CPU s", flush=True)


def generate_texture(index: int) -> Pixels:
    """Return a random 256 x 256 texture. Every twentieth is a rotated crop of its predecessor."""
    rng = np.random.default_rng(index)
    if index % 20 == 19:
        return rotate_image(crop_image(generate_texture(index - 1), rng), rng)
    layers = [cv2.resize(rng.integers(40, 216, (size, size), np.uint8), (256, 256)) for size in (24, 110)]
    return cv2.addWeighted(layers[0], 0.5, layers[1], 0.5, 0)


def benchmark_speed(image_count: int) -> None:
    """Print the time to fingerprint and to match `image_count` generated images. No file is decoded."""
    with measure_stage(f"{image_count} images, generation and fingerprints"), ThreadPoolExecutor(2) as pool:
        entries = list(pool.map(lambda index: index_image(index, generate_texture(index)), range(image_count)))
    with measure_stage(f"{image_count} images, matching and verification"):
        relations = find_relations(entries, generate_texture)
    found_count = sum(second % 20 == 19 and first == second - 1 for first, second, _ in relations)
    print(f"{found_count} of {image_count // 20} copies found, {len(relations) - found_count} false matches")


def benchmark_scaling(image_count: int) -> None:
    """Print the time of the matching stage alone, on `image_count` random fingerprints of the real size."""
    rng = np.random.default_rng(0)
    template = parse_fingerprint(compute_fingerprint(generate_texture(0)))
    features = np.tile(template.features, (image_count, 1))
    features["code"] = rng.integers(0, 2**64, features["code"].shape, np.uint64)
    positive_bits = rng.integers(0, 256, (image_count, len(template.frame_signs) // 2), np.uint8)
    checksums = rng.integers(0, 2**32, (image_count, len(template.line_checksums)), np.uint32)
    with measure_stage(f"{image_count} random fingerprints, matching"):
        find_duplicates(list(np.hstack([positive_bits, ~positive_bits])))
        find_seams(list(checksums))
        find_candidates(list(features))


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["detection", directory]:
            benchmark_detection(Path(directory))
        case ["false-matches", directory]:
            benchmark_false_matches(Path(directory))
        case ["speed", count]:
            benchmark_speed(int(count))
        case ["scaling", count]:
            benchmark_scaling(int(count))
        case _:
            sys.exit(__doc__)

"""Detection of copies of a complete image: re-encoded, resized, stretched, mirrored or rotated by right angles."""

from collections.abc import Iterator, Sequence

import cv2
import numpy as np

from porelab.imaging.datasets.leakage.features import generate_signs
from porelab.imaging.types import Pixels

MAX_RESIZED_PX = 255
GRID_SIZE = 32
DUPLICATE_SIMILARITY = 0.55
CANDIDATE_SIMILARITY = 0.33
BLOCK_SIZE = 1024
TABLE_COUNT = 12
KEY_BIT_COUNT = 16
BATCH_SIZE = 2048


def compute_frame_signs(image: Pixels) -> Pixels:
    """Return the signs of the high-pass filtered `image` at 32 x 32 grid points, as packed bits.

    High frequencies are used because successive layers of one build differ only there: their thumbnails look alike.
    """
    size_px = min(MAX_RESIZED_PX, *image.shape)
    resized = cv2.resize(image.astype(np.float32, copy=False), (size_px, size_px), interpolation=cv2.INTER_AREA)
    # The grid is symmetric, so that its points map onto each other under rotation and mirroring.
    positions = np.linspace(size_px // 80, size_px - 1 - size_px // 80, GRID_SIZE)
    first_half = positions[: GRID_SIZE // 2].round().astype(int)
    second_half = size_px - 1 - first_half[::-1]
    grid = np.concatenate([first_half, second_half])
    grid_indices = np.ix_(grid, grid)
    detail = resized[grid_indices] - cv2.blur(resized, (3, 3))[grid_indices]
    tolerance = 1e-4 * float(np.ptp(resized)) + 1e-2
    return np.packbits([detail > tolerance, detail < -tolerance])


def find_duplicates(signs_by_image: Sequence[Pixels]) -> list[tuple[int, int]]:
    """Return the sorted index pairs (lower, higher) of the images whose `compute_frame_signs` are similar."""
    bits = np.unpackbits(np.array(signs_by_image, np.uint8)).view(np.int8).reshape(-1, 2, GRID_SIZE, GRID_SIZE)
    signs = bits[:, 0] - bits[:, 1]
    # The sum of the eight orientations is invariant to orientation, and an eighth as long.
    rows, columns = np.triu_indices(GRID_SIZE // 2, 1)
    octants = [oriented[:, rows, columns] for oriented in _list_orientations(signs)]
    invariants = np.stack(octants).sum(axis=0, dtype=np.int8).astype(np.float32)
    candidates: set[tuple[int, int]] = set()
    for block in _iter_blocks(invariants):
        vectors = invariants[block]
        norms = _compute_norms(vectors)
        # Products of small integers are exact, so the result does not depend on the BLAS library.
        is_candidate = vectors @ vectors.T > np.outer(CANDIDATE_SIMILARITY * norms, norms)
        lower, higher = np.divmod(np.flatnonzero(is_candidate), len(block))
        is_ordered = lower < higher
        candidates.update(zip(block[lower[is_ordered]].tolist(), block[higher[is_ordered]].tolist(), strict=True))
    index_pairs = np.array(sorted(candidates), np.int64).reshape(-1, 2)
    duplicates = []
    for batch in np.array_split(index_pairs, 1 + len(index_pairs) // BATCH_SIZE):
        first, second = signs[batch[:, 0]], signs[batch[:, 1]]
        products = [(oriented * second).sum(axis=(1, 2), dtype=np.int16) for oriented in _list_orientations(first)]
        threshold = DUPLICATE_SIMILARITY * _compute_norms(first) * _compute_norms(second)
        duplicates += batch[np.max(products, axis=0) > threshold].tolist()
    return [(first_index, second_index) for first_index, second_index in duplicates]


def _iter_blocks(invariants: Pixels) -> Iterator[Pixels]:
    """Yield sorted blocks of at most `BLOCK_SIZE` indices. Similar `invariants` probably share at least one block."""
    if len(invariants) <= BLOCK_SIZE:
        yield np.arange(len(invariants))
        return
    hyperplanes = generate_signs(invariants.shape[1], TABLE_COUNT * KEY_BIT_COUNT)
    keys_by_table = np.packbits(invariants @ hyperplanes > 0, axis=1).view(">u2").T
    for keys in keys_by_table:
        for block in np.array_split(np.argsort(keys, kind="stable"), 1 + len(keys) // BLOCK_SIZE):
            yield np.sort(block)


def _list_orientations(squares: Pixels) -> list[Pixels]:
    """Return the four rotations of a batch of squares, and the four of its mirror image."""
    return [
        np.rot90(batch, rotation_count, (1, 2)) for batch in (squares, squares[:, ::-1]) for rotation_count in range(4)
    ]


def _compute_norms(values: Pixels) -> Pixels:
    squared_norms = np.square(values).sum(axis=tuple(range(1, values.ndim)), dtype=np.float32)
    # The lower bound keeps two nearly uniform images from matching on a few points.
    return np.asarray(np.maximum(np.sqrt(squared_norms), 8))

"""Blending of overlapping tiles."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from porelab.imaging.tiling import blend_tiles, iterate_blended_strips


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.integers(1, 150), st.integers(1, 150), st.sampled_from([16, 24, 64]), st.integers(1, 9))
def test_blend_tiles_reproduces_a_pixelwise_function(height, width, tile_size_px, batch_size):
    image = np.random.default_rng(0).random((height, width), np.float32)
    actual = blend_tiles(image, tile_size_px, lambda tiles: np.stack([tiles, tiles**2], axis=1), batch_size)
    assert np.allclose(actual, [image, image**2], atol=1e-5)


def test_blend_tiles_leaves_no_seam_from_errors_at_tile_edges():
    def clear_edge_pixels(tiles):
        return np.pad(tiles[:, None, 1:-1, 1:-1], [(0, 0), (0, 0), (1, 1), (1, 1)])

    assert blend_tiles(np.ones((200, 200), np.float32), 64, clear_edge_pixels, 4)[0, 1:-1, 1:-1].min() > 0.99


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 90), st.integers(1, 90), st.integers(2, 40), st.integers(1, 7))
def test_iterate_blended_strips_yields_each_row_once_and_unchanged(height, width, tile_size_px, batch_size):
    image = np.random.default_rng(0).random((height, width), np.float32)
    strips = list(iterate_blended_strips(image, tile_size_px, lambda tiles: tiles[:, None], batch_size))
    assert [row for rows, _ in strips for row in range(height)[rows]] == list(range(height))
    assert np.concatenate([maps[0] for _, maps in strips]) == pytest.approx(image, abs=1e-5)

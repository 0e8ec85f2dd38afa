"""Generated images for the tests of related images and splits."""

import cv2
import numpy as np


def add_noise(image, sigma, rng):
    """Return `image` with Gaussian noise of `sigma`, as uint8."""
    return rng.normal(image, sigma).clip(0, 255).astype(np.uint8)


def generate_texture(seed, shape=(256, 256)):
    """Return a random texture with detail at several scales."""
    rng = np.random.default_rng(seed)
    layers = [sigma * cv2.GaussianBlur(rng.normal(0, 50, shape), (0, 0), sigma) for sigma in (1, 2, 5)]
    return add_noise(128 + sum(layers), 2, rng)


def generate_pores(seed, shape=(256, 256)):
    """Return featureless metal with round pores on a jittered grid, and its mask."""
    rng = np.random.default_rng(seed)
    mask = np.zeros(shape, np.uint8)
    for y in range(20, shape[0] - 10, 42):
        for x in range(20, shape[1] - 10, 42):
            x_offset, y_offset = rng.integers(-8, 9, 2).tolist()
            cv2.circle(mask, (x + x_offset, y + y_offset), int(rng.integers(3, 10)), 1, -1)
    return add_noise(np.where(mask, 30, 200), 3, rng), mask > 0


def rotate_image(image, angle_degrees):
    """Return `image` rotated about its center, with black corners."""
    height, width = image.shape
    matrix = cv2.getRotationMatrix2D((width / 2, height / 2), angle_degrees, 1)
    return cv2.warpAffine(np.ascontiguousarray(image), matrix, (width, height))

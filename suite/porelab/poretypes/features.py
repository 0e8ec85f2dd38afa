"""The paper's filter bank: three smoothing filters and five edge operators at each of four scales."""

import cv2
import numpy as np

from porelab.imaging.types import Pixels

SCALES_PX = (3, 5, 25, 51)
OPERATORS = ("gaussian", "median", "variance", "canny", "roberts", "sobel", "scharr", "prewitt")
FEATURE_NAMES = ["grey", *(f"{operator}_{scale}" for scale in SCALES_PX for operator in OPERATORS)]

_DERIVATIVE_KERNEL = np.array([1, 0, -1], np.float32)
# Sobel, Scharr and Prewitt differ in their smoothing perpendicular to the derivative.
_SMOOTHING_KERNELS = [np.array(weights, np.float32) / sum(weights) for weights in ([1, 2, 1], [3, 10, 3], [1, 1, 1])]
_ROBERTS_KERNELS = np.array([[[1, 0], [0, -1]], [[0, 1], [-1, 0]]], np.float32)


def compute_pixel_features(image: Pixels) -> Pixels:
    """Return the features of an 8-bit grayscale `image`, of shape (features, pixels), in `FEATURE_NAMES` order."""
    gray = image.astype(np.float32)
    gray_squared = gray * gray
    planes = np.empty((len(FEATURE_NAMES), *image.shape), np.float32)
    planes[0] = gray
    for scale, scale_planes in zip(SCALES_PX, planes[1:].reshape(len(SCALES_PX), -1, *image.shape), strict=True):
        gaussian, median, variance, canny, roberts, *gradient_planes = scale_planes
        window = (scale, scale)
        cv2.GaussianBlur(gray, window, scale / 6, dst=gaussian)
        median[:] = cv2.medianBlur(image, scale)
        np.subtract(cv2.blur(gray_squared, window), cv2.blur(gray, window) ** 2, out=variance)
        # Smoothing lowers the gradient at an edge, so the thresholds decrease with the scale.
        canny[:] = cv2.Canny(cv2.convertScaleAbs(gaussian), 300 / scale, 600 / scale, L2gradient=True)
        diagonal, antidiagonal = (cv2.filter2D(gaussian, -1, kernel, anchor=(0, 0)) for kernel in _ROBERTS_KERNELS)
        cv2.magnitude(diagonal, antidiagonal, roberts)
        for smoothing_kernel, plane in zip(_SMOOTHING_KERNELS, gradient_planes, strict=True):
            gradient_x = cv2.sepFilter2D(gaussian, -1, _DERIVATIVE_KERNEL, smoothing_kernel)
            gradient_y = cv2.sepFilter2D(gaussian, -1, smoothing_kernel, _DERIVATIVE_KERNEL)
            cv2.magnitude(gradient_x, gradient_y, plane)
    return planes.reshape(len(FEATURE_NAMES), -1)

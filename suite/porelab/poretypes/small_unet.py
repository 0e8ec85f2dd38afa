"""The paper's five-level U-Net on 128 x 128 patches, with the augmentation that the paper says it lacked."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import cv2
import numpy as np
import torch
from torch import Tensor, nn

from porelab.core.specs.poretypes import BACKGROUND, CLASSES
from porelab.fitting.memory_format import FLIP_AXES
from porelab.imaging.analysis.specimen_mask import METAL_LEVEL
from porelab.imaging.types import Pixels
from porelab.poretypes.labels import LabeledSection, sample_pixels
from porelab.poretypes.pixel_network import BatchSampler, PixelNetwork, to_network_input

PATCH_SIZE_PX = 128
TOTAL_STRIDE = 32
BATCH_SIZE = 8
MAX_ZOOM = 1.3
PATCHES_PER_CLASS = 80


def _build_stage(conv: nn.Conv2d | nn.ConvTranspose2d) -> nn.Sequential:
    return nn.Sequential(conv, nn.BatchNorm2d(conv.out_channels), nn.ReLU(True))


class _UNetModule(nn.Module):
    """Five convolutions down to 4 x 4, four transposed ones up to 64 x 64, and a last one to 128 x 128."""

    def __init__(self, width: int) -> None:
        super().__init__()
        widths = [width * factor for factor in (1, 2, 3, 4, 6)]
        self.down = nn.ModuleList(
            _build_stage(nn.Conv2d(in_channels, out_channels, 4, 2, 1, bias=False))
            for in_channels, out_channels in pairwise([1, *widths])
        )
        self.up = nn.ModuleList(
            _build_stage(nn.ConvTranspose2d(in_channels * (2 if level else 1), out_channels, 4, 2, 1, bias=False))
            for level, (in_channels, out_channels) in enumerate(pairwise(widths[::-1]))
        )
        self.last = nn.ConvTranspose2d(2 * width, len(CLASSES), 3, 2, 1, 1)

    def forward(self, images: Tensor) -> Tensor:
        features, skips = images, []
        for stage in self.down:
            features = stage(features)
            skips.append(features)
        for stage, skip in zip(self.up, skips[-2::-1], strict=True):
            features = torch.cat([stage(features), skip], 1)
        logits: Tensor = self.last(features)
        return logits


class SmallUNet(PixelNetwork):
    """A `Classifier` trained on augmented patches around class-balanced pixels."""

    def build_network(self, width: int) -> nn.Module:
        return _UNetModule(width)

    def create_batch_sampler(self, sections: Sequence[LabeledSection]) -> BatchSampler:
        indices_per_section = sample_pixels(
            sections, 100 * PATCHES_PER_CLASS, is_balanced=True, rng=np.random.default_rng(self.spec.seed)
        )
        section_indices = np.repeat(np.arange(len(sections)), [len(indices) for indices in indices_per_section])
        pixel_indices = np.concatenate(indices_per_section)
        batch_count = PATCHES_PER_CLASS * len(CLASSES) // BATCH_SIZE

        def sample_batches(rng: np.random.Generator) -> Iterator[tuple[Pixels, Pixels]]:
            for batch_indices in rng.integers(len(pixel_indices), size=(batch_count, BATCH_SIZE)):
                pairs = [
                    _sample_patch(sections[int(section_indices[index])], int(pixel_indices[index]), rng)
                    for index in batch_indices
                ]
                patches, classes = np.stack(pairs, axis=1)
                yield patches, classes

        return sample_batches

    def compute_dense_logits(self, image: Pixels) -> Tensor:
        """Return the mean over four flips, which also reduces the grid artifacts of the strided convolutions."""
        height, width = image.shape
        padded = np.pad(image, [(0, -height % TOTAL_STRIDE), (0, -width % TOTAL_STRIDE)], constant_values=METAL_LEVEL)
        logits_per_flip = [self.network(to_network_input(padded[None]).flip(axes)).flip(axes) for axes in FLIP_AXES]
        return torch.cat(logits_per_flip).mean(0)[:, :height, :width]


def _sample_patch(section: LabeledSection, pixel_index: int, rng: np.random.Generator) -> Pixels:
    """Return the stacked image and classes near `pixel_index`, randomly shifted, rotated, mirrored and scaled.

    The scaling is slight, so that no transform changes a pore's type.
    """
    linear = cv2.getRotationMatrix2D((0, 0), rng.uniform(0, 360), MAX_ZOOM ** rng.uniform(-1, 1))[:, :2]
    linear = linear * [rng.choice([-1, 1]), 1]
    row, column = divmod(pixel_index, section.image.shape[1])
    translation = PATCH_SIZE_PX * rng.uniform(0.4, 0.6, 2) - linear @ [column, row]
    affine = np.column_stack([linear, translation])
    # The image is sampled by nearest neighbor too, since interpolation would smooth the noise that full images have.
    patches = [
        cv2.warpAffine(plane, affine, (PATCH_SIZE_PX, PATCH_SIZE_PX), flags=cv2.INTER_NEAREST, borderValue=[fill_value])
        for plane, fill_value in ((section.image, METAL_LEVEL), (section.targets, BACKGROUND))
    ]
    return np.stack(patches)

"""The paper's CNN, which classifies the pixel at (10, 10) of a 20 x 20 window."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor, nn
from torch.nn import functional

from porelab.core.specs.poretypes import CLASSES
from porelab.imaging.analysis.specimen_mask import METAL_LEVEL
from porelab.imaging.types import Pixels
from porelab.poretypes.labels import LabeledSection, sample_pixels
from porelab.poretypes.pixel_network import BatchSampler, PixelNetwork, to_network_input

WINDOW_SIZE_PX = 20
BATCH_SIZE = 256


def pad_for_windows(image: Pixels) -> Pixels:
    """Return `image` padded with `METAL_LEVEL`, so that every pixel has a complete window."""
    return np.pad(image, (WINDOW_SIZE_PX // 2, WINDOW_SIZE_PX // 2 - 1), constant_values=METAL_LEVEL)


class WindowCNN(PixelNetwork):
    """A `Classifier` trained on a fixed, class-balanced sample of windows."""

    def build_network(self, width: int) -> nn.Module:
        blocks = [[nn.Conv2d(in_channels, width, 5), nn.MaxPool2d(2), nn.LeakyReLU()] for in_channels in (1, width)]
        # The fully connected layers, expressed as convolutions over the remaining 2 x 2 feature map.
        head = [nn.Conv2d(width, 4 * width, 2), nn.LeakyReLU(), nn.Conv2d(4 * width, len(CLASSES), 1)]
        return nn.Sequential(*blocks[0], *blocks[1], *head)

    def create_batch_sampler(self, sections: Sequence[LabeledSection]) -> BatchSampler:
        assert self.spec.windows_per_class
        indices_per_section = sample_pixels(
            sections, self.spec.windows_per_class, is_balanced=True, rng=np.random.default_rng(self.spec.seed)
        )
        windows_per_section, targets_per_section = [], []
        for section, pixel_indices in zip(sections, indices_per_section, strict=True):
            positions = np.unravel_index(pixel_indices, section.image.shape)
            all_windows = sliding_window_view(pad_for_windows(section.image), (WINDOW_SIZE_PX, WINDOW_SIZE_PX))
            windows_per_section.append(all_windows[positions])
            targets_per_section.append(section.classes[positions])
        windows, targets = np.concatenate(windows_per_section), np.concatenate(targets_per_section)
        batch_count = -(-len(targets) // BATCH_SIZE)

        def sample_batches(rng: np.random.Generator) -> Iterator[tuple[Pixels, Pixels]]:
            for batch_indices in np.array_split(rng.permutation(len(targets)), batch_count):
                yield windows[batch_indices], targets[batch_indices]

        return sample_batches

    def compute_dense_logits(self, image: Pixels) -> Tensor:
        """Evaluate all windows in one pass: each pooling uses stride 1, and doubles the dilation of later layers."""
        features, dilation = to_network_input(pad_for_windows(image)[None]), 1
        for layer in self.network.children():
            if isinstance(layer, nn.Conv2d):
                features = functional.conv2d(features, layer.weight, layer.bias, dilation=dilation)
            elif isinstance(layer, nn.MaxPool2d):
                features = functional.max_pool2d(features, 2, 1, dilation=dilation)
                dilation *= 2
            else:
                features = layer(features)
        return features[0]

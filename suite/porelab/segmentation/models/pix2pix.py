"""The networks of pix2pix: Isola, Zhu, Zhou and Efros, "Image-to-Image Translation with Conditional
Adversarial Networks" (2017)."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

DROPOUT_LEVEL_COUNT = 3


def _build_downsampling_block(
    in_channels: int, out_channels: int, use_batch_norm: bool, stride: int = 2
) -> nn.Sequential:
    conv = nn.Conv2d(in_channels, out_channels, 4, stride, 1, bias=not use_batch_norm)
    return nn.Sequential(conv, *([nn.BatchNorm2d(out_channels)] if use_batch_norm else []), nn.LeakyReLU(0.2, True))


def _initialize_weights(network: nn.Module) -> None:
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
            nn.init.normal_(layer.weight, std=0.02)


class Generator(nn.Module):
    """A U-Net from a mask to an image in 0 to 1. Dropout is its only source of randomness, so it is always enabled."""

    def __init__(self, width: int, size_px: int) -> None:
        super().__init__()
        # One level for each factor of 2 in size_px, up to 8.
        level_count = min(8, (size_px & -size_px).bit_length() - 1)
        widths = [width * min(8, 2**level) for level in range(level_count)]
        self.down = nn.ModuleList(
            _build_downsampling_block(in_channels, out_channels, use_batch_norm=0 < level < level_count - 1)
            for level, (in_channels, out_channels) in enumerate(pairwise([1, *widths]))
        )
        self.up = nn.ModuleList(
            nn.Sequential(
                nn.ConvTranspose2d(in_channels * (2 if level else 1), out_channels, 4, 2, 1, bias=False),
                nn.BatchNorm2d(out_channels),
            )
            for level, (in_channels, out_channels) in enumerate(pairwise(widths[::-1]))
        )
        self.out = nn.ConvTranspose2d(2 * width, 1, 4, 2, 1)
        _initialize_weights(self)

    def forward(self, masks: Tensor) -> Tensor:
        skips = [2 * masks - 1]
        for down in self.down:
            skips.append(down(skips[-1]))
        features = skips.pop()
        for level, up in enumerate(self.up):
            features = functional.dropout(up(features), 0.5, training=level < DROPOUT_LEVEL_COUNT)
            features = torch.cat([features.relu(), skips.pop()], 1)
        logits: Tensor = self.out(features)
        return (logits.float().tanh() + 1) / 2


class PatchDiscriminator(nn.Module):
    """Classifies each 70x70 patch of a mask-image pair as real or generated."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            _build_downsampling_block(2, width, use_batch_norm=False),
            _build_downsampling_block(width, 2 * width, use_batch_norm=True),
            _build_downsampling_block(2 * width, 4 * width, use_batch_norm=True),
            _build_downsampling_block(4 * width, 8 * width, use_batch_norm=True, stride=1),
            nn.Conv2d(8 * width, 1, 4, 1, 1),
        )
        _initialize_weights(self)

    def forward(self, masks: Tensor, images: Tensor) -> Tensor:
        pairs = 2 * torch.cat([masks, images], 1) - 1
        logits: Tensor = self.layers(pairs.contiguous(memory_format=torch.channels_last))
        return logits.float()

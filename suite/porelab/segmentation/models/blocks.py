"""Layers that several networks share."""

from torch import Tensor, nn

REDUCTION_RATIO = 8
PRIOR_LOG_ODDS = -4.0


def build_conv_block(
    in_channels: int, out_channels: int, conv_count: int = 2, use_pooling: bool = False
) -> nn.Sequential:
    """Return `conv_count` times a 3x3 convolution, batch normalization and ReLU; `use_pooling` adds 2x2 max pooling."""
    layers: list[nn.Module] = []
    for channels in [in_channels] + [out_channels] * (conv_count - 1):
        layers += [
            nn.Conv2d(channels, out_channels, 3, padding=1, bias=False),
            nn.BatchNorm2d(out_channels),
            nn.ReLU(True),
        ]
    if use_pooling:
        # Pooling and ReLU commute, and in this order ReLU processes a quarter of the values.
        layers.insert(-1, nn.MaxPool2d(2))
    return nn.Sequential(*layers)


def compute_spatial_mean(features: Tensor) -> Tensor:
    """Return the global average pooling of `features`, of shape (batch, channels)."""
    # Reducing over this view keeps the gradient in channels-last memory format.
    return features.permute(0, 2, 3, 1).mean((1, 2))


def initialize_prior_bias(head: nn.Conv2d) -> nn.Conv2d:
    """Set the bias of `head` to a defect probability of 2%, and return `head`.

    From a probability of 50%, Adam needs thousands of steps for this bias alone.
    """
    assert head.bias is not None
    nn.init.constant_(head.bias, PRIOR_LOG_ODDS)
    return head


def build_bottleneck_mlp(channels: int) -> nn.Sequential:
    """Return a two-layer MLP on `channels` features, with a hidden layer `REDUCTION_RATIO` times narrower."""
    hidden_channels = max(1, channels // REDUCTION_RATIO)
    return nn.Sequential(nn.Linear(channels, hidden_channels), nn.ReLU(), nn.Linear(hidden_channels, channels))


class ChannelAttention(nn.Module):
    """Equation 7: weights of shape (batch, channels, 1, 1) from average and maximum pooling."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.mlp = build_bottleneck_mlp(channels)

    def forward(self, features: Tensor) -> Tensor:
        logits: Tensor = self.mlp(compute_spatial_mean(features)) + self.mlp(features.amax((2, 3)))
        return logits.sigmoid()[:, :, None, None]

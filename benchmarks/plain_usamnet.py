"""Baseline U-SAMNet and training loop, implemented directly from the paper in eager fp32 PyTorch with a DataLoader."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset


def build_encoder_block(in_channels: int, out_channels: int) -> nn.Sequential:
    """Return two 3x3 convolutions from `in_channels` to `out_channels`, followed by 2x2 max pooling."""
    return nn.Sequential(
        *(
            nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False),
            nn.BatchNorm2d(out_channels),
            nn.ReLU(inplace=True),
        ),
        *(
            nn.Conv2d(out_channels, out_channels, 3, padding=1, bias=False),
            nn.BatchNorm2d(out_channels),
            nn.ReLU(inplace=True),
        ),
        nn.MaxPool2d(2),
    )


def build_decoder_block(in_channels: int, out_channels: int) -> nn.Sequential:
    """Return a transposed convolution from `in_channels` to `out_channels` that doubles the resolution."""
    return nn.Sequential(
        nn.ConvTranspose2d(in_channels, out_channels, 3, 2, 1, 1, bias=False),
        nn.BatchNorm2d(out_channels),
        nn.ReLU(inplace=True),
    )


class PlainUSAMNet(nn.Module):
    """U-SAMNet or an ablation `variant`, with parameters in porelab's order so that initial values can be copied."""

    def __init__(self, width: int, variant: str = "usamnet") -> None:
        super().__init__()
        self.variant = variant
        self.e1, self.e2, self.e3 = (
            build_encoder_block(1, width),
            build_encoder_block(width, 2 * width),
            build_encoder_block(2 * width, 4 * width),
        )
        self.d3, self.d2, self.d1 = (
            build_decoder_block(4 * width, 2 * width),
            build_decoder_block(4 * width, width),
            build_decoder_block(2 * width, width),
        )
        self.segment = nn.Conv2d(width, 1, 1)
        self.mlp = nn.Sequential(nn.Linear(4 * width, width // 2), nn.ReLU(), nn.Linear(width // 2, 4 * width))
        self.gate = nn.Conv2d(4 * width, 1, 1)
        self.classify = nn.Sequential(nn.Linear(width, 2 * width), nn.ReLU(), nn.Dropout(0.5), nn.Linear(2 * width, 1))
        self.denoise = nn.Conv2d(width, 1, 1)

    def extract_features(self, images: Tensor) -> Tensor:
        """Return the decoder's last feature map for `images`."""
        e1 = self.e1(images)
        e2 = self.e2(e1)
        e3 = gated = self.e3(e2)
        if not self.variant.endswith("no-uga"):
            gated = e3 * (self.mlp(e3.mean((2, 3))) + self.mlp(e3.amax((2, 3)))).sigmoid()[:, :, None, None]
        if not self.variant.endswith(("no-uga", "no-uncertainty")):
            gated = gated * (1 - compute_dropout_variance(self.gate, e3)).to(gated.dtype)
        return self.d1(torch.cat([self.d2(torch.cat([self.d3(gated), e2], 1)), e1], 1))

    def forward(self, images: Tensor, masks: Tensor, clean: Tensor) -> tuple[Tensor, Tensor]:
        """Return the total loss and the segmentation loss. `clean` is the denoising target."""
        features = self.extract_features(images)
        loss = segmentation_loss = functional.binary_cross_entropy_with_logits(self.segment(features), masks)
        if not self.variant.endswith("no-multitask"):
            image_logits = self.classify(features.mean((2, 3)))[:, 0]
            loss = loss + functional.binary_cross_entropy_with_logits(image_logits, masks.amax((1, 2, 3)))
        if not self.variant.endswith(("no-multitask", "no-denoising")):
            loss = loss + functional.mse_loss(self.denoise(features).sigmoid(), clean)
        return loss, segmentation_loss

    def predict_maps(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the probability, uncertainty and denoised maps of `images`."""
        features = self.extract_features(images)
        return (
            self.segment(features).sigmoid(),
            compute_dropout_variance(self.segment, features),
            self.denoise(features).sigmoid(),
        )


def compute_dropout_variance(conv: nn.Conv2d, features: Tensor) -> Tensor:
    """Return the variance of the sigmoid of `conv` over ten dropout samples of `features`."""
    return torch.stack([conv(functional.dropout(features)).sigmoid() for _ in range(10)]).var(0, correction=0)


class RotatedDataset(Dataset):
    """Image-mask `pairs`, each in `rotation_count` rotations. Decoding and resizing are excluded from epoch times."""

    def __init__(self, pairs: Tensor, rotation_count: int) -> None:
        self.pairs, self.rotation_count = pairs, rotation_count

    def __len__(self) -> int:
        return self.rotation_count * len(self.pairs)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        pair = self.pairs[index // self.rotation_count].rot90(index % self.rotation_count, (1, 2))
        return pair[:1], pair[1:]


def train_epochs(
    network: PlainUSAMNet,
    training_pairs: Tensor,
    validation_pairs: Tensor,
    device: str,
    checkpoint_path: Path,
    is_hand_tuned: bool = False,
) -> Iterator[float]:
    """Train `network` indefinitely, and yield each epoch's training loss after validation and a checkpoint.

    `is_hand_tuned` adds an experienced user's optimizations: half precision, channels-last, and data on the device.
    """
    network.to(device, memory_format=torch.channels_last if is_hand_tuned else torch.contiguous_format)
    create_autocast = partial(torch.autocast, device, enabled=is_hand_tuned)
    scaler = torch.amp.GradScaler(device, enabled=is_hand_tuned and device == "cuda")
    device_pairs = (
        torch.cat([training_pairs.rot90(rotation, (2, 3)) for rotation in range(4)]).to(device)
        if is_hand_tuned
        else None
    )
    adam = torch.optim.Adam(network.parameters(), 1e-3)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(adam, factor=0.5, patience=5, min_lr=1e-6)
    loader_options = {"num_workers": 4, "pin_memory": True, "persistent_workers": True} if device == "cuda" else {}
    loader = DataLoader(RotatedDataset(training_pairs, 4), batch_size=16, shuffle=True, **loader_options)
    while True:
        network.train()
        losses = []
        batches = (
            (device_pairs[indices].split(1, 1) for indices in torch.randperm(len(device_pairs)).split(16))
            if is_hand_tuned
            else loader
        )
        for clean, masks in batches:
            clean, masks = clean.to(device), masks.to(device)
            with create_autocast():
                loss, _ = network((clean + 0.02 * torch.randn_like(clean)).clamp(0, 1), masks, clean)
            adam.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(adam)
            scaler.update()
            losses.append(loss.detach() if is_hand_tuned else loss.item())
        network.eval()
        with torch.no_grad(), create_autocast():
            batches = (
                (images.to(device), masks.to(device))
                for images, masks in DataLoader(RotatedDataset(validation_pairs, 1), batch_size=16)
            )
            scheduler.step(sum(network(images, masks, images)[1].item() for images, masks in batches))
        torch.save({"network": network.state_dict(), "adam": adam.state_dict()}, checkpoint_path)
        yield float(sum(losses) / len(losses))

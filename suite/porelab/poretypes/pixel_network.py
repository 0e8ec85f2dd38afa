"""The base class of the neural pixel classifiers: the window CNN and the small U-Net."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from porelab.core.context import RunContext
from porelab.core.specs.base import IGNORE_INDEX
from porelab.core.specs.poretypes import CLASSES, PoreTypeSpec
from porelab.core.storage.store import Progress, RunDirectory
from porelab.fitting.hardware import choose_hardware
from porelab.fitting.memory_format import to_channels_last
from porelab.fitting.optimization import Optimizer
from porelab.fitting.training_loop import CompositeState, EpochMetrics, run_epochs
from porelab.fitting.weights import load_weights, save_weights
from porelab.imaging.analysis.specimen_mask import METAL_LEVEL
from porelab.imaging.types import Pixels
from porelab.poretypes.labels import LabeledSection

BatchSampler = Callable[[np.random.Generator], Iterator[tuple[Pixels, Pixels]]]
"""Yields one epoch of batches, each as 8-bit patches and their classes."""


def to_network_input(patches: Pixels) -> Tensor:
    """Return 8-bit `patches` as a float batch in which metal is 0, so that zero padding is equivalent to metal."""
    return to_channels_last(1 - torch.from_numpy(np.ascontiguousarray(patches))[:, None] / METAL_LEVEL)


class PixelNetwork(CompositeState):
    """A neural `Classifier`. A subclass supplies the network, the batch sampler and inference on a full image."""

    network: nn.Module

    def __init__(self, spec: PoreTypeSpec) -> None:
        assert spec.width
        self.spec = spec
        torch.manual_seed(spec.seed)
        self.network = self.build_network(spec.width).to(memory_format=torch.channels_last)

    def build_network(self, width: int) -> nn.Module:
        """Return an untrained network with `width` channels in its first layer."""
        raise NotImplementedError

    def create_batch_sampler(self, sections: Sequence[LabeledSection]) -> BatchSampler:
        """Return a sampler of training batches from `sections`."""
        raise NotImplementedError

    def compute_dense_logits(self, image: Pixels) -> Tensor:
        """Return the logits for every pixel of `image`, of shape (classes, height, width)."""
        raise NotImplementedError

    def fit(
        self, training: Sequence[LabeledSection], validation: Sequence[LabeledSection], context: RunContext
    ) -> Iterator[Progress]:
        spec, hardware = self.spec, choose_hardware(context)
        assert spec.learning_rate and spec.epochs
        epoch_count, initial_learning_rate = spec.epochs, spec.learning_rate
        self.optimizer = Optimizer(self.network.parameters(), hardware, initial_learning_rate)
        self.components = {"network": self.network, "optimiser": self.optimizer}
        sample_training_batches = self.create_batch_sampler(training)
        validation_batches: list[tuple[Pixels, Pixels]] = []
        if any(section.classes.any() for section in validation):
            sample_validation_batches = self.create_batch_sampler(validation)
            validation_batches = list(sample_validation_batches(np.random.default_rng(0)))

        def compute_loss(patches: Pixels, classes: Pixels) -> Tensor:
            with hardware.create_autocast():
                logits = self.network(to_network_input(patches)).float()
            targets = torch.from_numpy(classes).long().view(logits[:, 0].shape)
            # Each class has about the same total weight in a batch, as it does in the macro recall.
            class_counts = torch.bincount(targets.ravel(), minlength=len(CLASSES))[: len(CLASSES)]
            class_weights = 1 / (class_counts + 0.02 * int(class_counts.sum()))
            return functional.cross_entropy(logits, targets, class_weights, ignore_index=IGNORE_INDEX)

        def run_epoch(rng: np.random.Generator, epoch: int) -> EpochMetrics:
            decay_factor = np.cos(np.pi / 2 * (epoch - 1) / epoch_count) ** 2
            self.optimizer.learning_rate.fill_(initial_learning_rate * decay_factor)
            self.network.train()
            training_losses = []
            for batch in sample_training_batches(rng):
                loss = compute_loss(*batch)
                self.optimizer.apply_gradients(loss)
                training_losses.append(loss.item())
            self.network.eval()
            with torch.no_grad():
                validation_losses = [compute_loss(*batch).item() for batch in validation_batches]
            losses_by_split = {"train": training_losses, "val": validation_losses}
            return {split: {"loss": float(np.mean(losses))} for split, losses in losses_by_split.items() if losses}

        yield from run_epochs(context.run_directory, self, run_epoch, spec.seed, epoch_count, hardware.name)
        save_weights(context.run_directory, self.network.state_dict())

    def load_weights(self, run_directory: RunDirectory) -> None:
        self.network.load_state_dict(load_weights(run_directory))

    def predict_probabilities(self, image: Pixels) -> Pixels:
        self.network.eval()
        with torch.no_grad():
            return np.asarray(self.compute_dense_logits(image).contiguous().softmax(0).numpy())

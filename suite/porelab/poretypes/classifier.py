"""The pore-type classifier interface, which training and `porelab pores` use."""

import pkgutil
from collections.abc import Iterator, Sequence
from typing import Protocol

from porelab.core.context import RunContext
from porelab.core.specs.poretypes import CLASSIFIERS, PoreTypeSpec
from porelab.core.storage.store import Progress, RunDirectory
from porelab.imaging.tiling import blend_tiles
from porelab.imaging.types import Pixels
from porelab.poretypes.labels import LabeledSection

TILE_SIZE_PX = 1024


class Classifier(Protocol):
    """Assigns class probabilities to each pixel of a section."""

    def fit(
        self, training: Sequence[LabeledSection], validation: Sequence[LabeledSection], context: RunContext
    ) -> Iterator[Progress]:
        """Fit to the `training` sections, yielding progress, and save the weights in the run directory."""

    def load_weights(self, run_directory: RunDirectory) -> None:
        """Load the weights in `run_directory`. Raise `RunError` if they are missing or corrupt."""

    def predict_probabilities(self, image: Pixels) -> Pixels:
        """Return the probabilities for an illumination-normalized 8-bit `image`, of shape (classes, height, width)."""


def build_classifier(spec: PoreTypeSpec) -> Classifier:
    """Return an untrained classifier of the type that `spec.model` names."""
    classifier: Classifier = pkgutil.resolve_name(CLASSIFIERS[spec.model].builder)(spec)
    return classifier


def predict_tiled_probabilities(classifier: Classifier, image: Pixels) -> Pixels:
    """Return the class probabilities of `image`, computed in blended tiles if it is larger than two tiles."""
    if image.size <= 2 * TILE_SIZE_PX**2:
        return classifier.predict_probabilities(image)
    return blend_tiles(
        image, TILE_SIZE_PX, lambda tiles: classifier.predict_probabilities(tiles[0])[None], batch_size=1
    )

"""The late fusion of the random forest and the window CNN."""

from collections.abc import Iterator, Sequence

import numpy as np

from porelab.core.context import RunContext
from porelab.core.specs.poretypes import PoreTypeSpec
from porelab.core.storage.store import Progress, RunDirectory
from porelab.imaging.types import Pixels
from porelab.poretypes.forest import ForestClassifier
from porelab.poretypes.labels import LabeledSection
from porelab.poretypes.window_cnn import WindowCNN


class FusionClassifier:
    """A `Classifier` that averages the probabilities of a `ForestClassifier` and a `WindowCNN`."""

    def __init__(self, spec: PoreTypeSpec) -> None:
        self.forest, self.cnn = ForestClassifier(spec), WindowCNN(spec)

    def fit(
        self, training: Sequence[LabeledSection], validation: Sequence[LabeledSection], context: RunContext
    ) -> Iterator[Progress]:
        yield from self.cnn.fit(training, validation, context)
        self.forest.fit_or_load(training, context)

    def load_weights(self, run_directory: RunDirectory) -> None:
        self.forest.load_weights(run_directory)
        self.cnn.load_weights(run_directory)

    def predict_probabilities(self, image: Pixels) -> Pixels:
        return np.asarray((self.forest.predict_probabilities(image) + self.cnn.predict_probabilities(image)) / 2)

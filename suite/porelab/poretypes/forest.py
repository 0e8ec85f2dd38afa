"""The random forest classifier on filter bank features."""

import logging
from collections.abc import Iterator, Sequence

import numpy as np
import safetensors.numpy
from sklearn.ensemble import RandomForestClassifier

from porelab.core.checksums import read_verified_safetensors, serialize_safetensors
from porelab.core.context import RunContext
from porelab.core.errors import RunError
from porelab.core.specs.poretypes import BACKGROUND, CLASSES, PoreTypeSpec
from porelab.core.storage.store import Progress, RunDirectory
from porelab.imaging.types import Pixels
from porelab.poretypes.features import FEATURE_NAMES, compute_pixel_features
from porelab.poretypes.labels import LabeledSection, sample_pixels
from porelab.poretypes.tree_serialization import deserialize_trees, serialize_trees

FOREST_FILE_NAME = "forest.safetensors"
SCREENING_TREE_COUNT = 5


class ForestClassifier:
    """A `Classifier` that is fitted with scikit-learn, and predicts with the trees loaded from its saved file."""

    def __init__(self, spec: PoreTypeSpec) -> None:
        self.spec = spec
        class_weight = "balanced" if spec.balanced else None
        self.estimator = RandomForestClassifier(spec.trees, class_weight=class_weight, random_state=spec.seed)

    def fit(
        self, training: Sequence[LabeledSection], validation: Sequence[LabeledSection], context: RunContext
    ) -> Iterator[Progress]:
        yield Progress(step=0, steps=1, device="CPU")
        self.fit_or_load(training, context)

    def fit_or_load(self, training: Sequence[LabeledSection], context: RunContext) -> None:
        """Load the run's saved forest if it is intact. Otherwise fit one to `training`, save it and load it."""
        run_directory = context.run_directory
        path = run_directory.path / FOREST_FILE_NAME
        if path.exists():
            try:
                return self.load_weights(run_directory)
            except RunError:
                logging.getLogger(__name__).warning("%s is corrupt, and is fitted again.", path)
        assert self.spec.samples_per_class
        rng = np.random.default_rng(self.spec.seed)
        pixel_indices = sample_pixels(training, self.spec.samples_per_class, bool(self.spec.balanced), rng)
        samples = list(zip(training, pixel_indices, strict=True))
        features = np.concatenate([compute_pixel_features(section.image)[:, indices].T for section, indices in samples])
        targets = np.concatenate([section.classes.ravel()[indices] for section, indices in samples])
        self.estimator.set_params(n_jobs=context.thread_count).fit(features, targets)
        importances = zip(FEATURE_NAMES, self.estimator.feature_importances_, strict=True)
        run_directory.write_scalars((f"importance_{name}", value, None) for name, value in importances)
        content = serialize_safetensors(safetensors.numpy.save, serialize_trees(self.estimator))
        run_directory.write_file(FOREST_FILE_NAME, content)
        return self.load_weights(run_directory)

    def load_weights(self, run_directory: RunDirectory) -> None:
        path = run_directory.path / FOREST_FILE_NAME
        try:
            arrays = safetensors.numpy.load(read_verified_safetensors(path))
            self.trees = list(deserialize_trees(arrays))
        except (OSError, KeyError, ValueError, safetensors.SafetensorError) as error:
            raise RunError(f"{path} is damaged ({error}). Delete its directory, and run its job again.") from None

    def predict_probabilities(self, image: Pixels) -> Pixels:
        """Skip the remaining trees where the first `SCREENING_TREE_COUNT` all predict background (most pixels)."""
        features = compute_pixel_features(image).T
        is_candidate = np.full(len(features), len(self.trees) <= SCREENING_TREE_COUNT)
        for tree, class_fractions in self.trees[:SCREENING_TREE_COUNT]:
            is_candidate |= (class_fractions[:, BACKGROUND] < 1)[tree.apply(features)]
        candidate_features = np.ascontiguousarray(features[is_candidate])
        probabilities = np.zeros((len(CLASSES), len(features)), np.float32)
        probabilities[BACKGROUND] = 1
        fraction_sums = sum(
            class_fractions.take(tree.apply(candidate_features), axis=0) for tree, class_fractions in self.trees
        )
        probabilities[:, is_candidate] = np.transpose(fraction_sums) / len(self.trees)
        return probabilities.reshape(-1, *image.shape)

"""The runner of `poretype` runs."""

from collections.abc import Iterator

import cv2

from porelab.core.context import RunContext
from porelab.core.runs import Run
from porelab.core.specs.poretypes import PoreTypeSpec
from porelab.core.storage.store import Progress
from porelab.poretypes.classifier import build_classifier, predict_tiled_probabilities
from porelab.poretypes.labels import iter_labeled_sections
from porelab.poretypes.scoring import PoreTypeEvaluator


def train_pore_classifier(run: Run, context: RunContext) -> Iterator[Progress]:
    """Fit the classifier of `run`, yielding progress, and write its scores on every split to the run directory."""
    spec = run.spec
    assert isinstance(spec, PoreTypeSpec) and spec.pixel_size_um
    cv2.setNumThreads(context.thread_count)
    training, validation = (list(iter_labeled_sections(run, context, split)) for split in ("train", "val"))
    classifier = build_classifier(spec)
    yield from classifier.fit(training, validation, context)
    evaluator = PoreTypeEvaluator(spec.pixel_size_um)
    for split, sections in (
        ("train", training),
        ("val", validation),
        ("test", iter_labeled_sections(run, context, "test")),
    ):
        for section in sections:
            evaluator.add_section(split, section, predict_tiled_probabilities(classifier, section.image))
    evaluator.write_tables(context.run_directory)

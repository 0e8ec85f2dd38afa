"""The runner of `annotate` runs, which evaluate the classical annotator as an untrained baseline."""

from collections.abc import Iterator

import cv2
import numpy as np

from porelab.core.context import RunContext
from porelab.core.runs import Run
from porelab.core.specs.annotation import AnnotateSpec
from porelab.core.storage.store import Progress
from porelab.imaging.annotation.pipeline import annotate_image, draw_annotation_overlay
from porelab.imaging.evaluation.evaluator import ImagePrediction, evaluate_method
from porelab.imaging.io.encoding import convert_to_uint8
from porelab.imaging.types import Pixels


def score_annotator(run: Run, context: RunContext) -> Iterator[Progress]:
    """Annotate the held-out images of `run` and write their scores to the run directory, yielding progress."""
    spec = run.spec
    assert isinstance(spec, AnnotateSpec)
    cv2.setNumThreads(context.thread_count)
    yield Progress(step=0, steps=1, device="CPU")

    def predict_image(name: str, image: Pixels, is_test_image: bool) -> ImagePrediction:
        uint8_image = convert_to_uint8(image)
        annotation = annotate_image(uint8_image, spec)
        views = annotation.stages | {"overlay": draw_annotation_overlay(uint8_image, annotation)}
        return ImagePrediction(annotation.mask.astype(np.float32), views=views)

    evaluate_method(predict_image, 0.5, run, context, has_probabilities=False)

"""The settings of the classical annotator, and the spec of the run that scores it as a baseline."""

from collections.abc import Sequence
from typing import Literal, Self

from pydantic import Field, model_validator

from porelab.core.settings import Settings
from porelab.core.specs.base import DataSpec, Parent


class AnnotatorSettings(Settings):
    """The parameters of Section 3.1.2 of the U-SAMNet paper.

    Lengths and areas are in pixels of 25 µm, and scale with the image.
    """

    pixel_size_um: float | None = Field(None, ge=0.1, le=1000)
    blur_size: int = Field(5, ge=1, le=99)
    sharpen_centre: float = Field(5.0, ge=1)
    clahe_clip: float = Field(2.0, gt=0)
    clahe_tiles: int = Field(8, ge=1, le=64)
    median_size: int = Field(5, ge=1, le=31)
    sobel_size: Literal[1, 3, 5, 7] = 3
    sobel_threshold: float = Field(20.0, ge=0)
    coupons_from: Literal["image", "contrast", "edges", "whole-image"] = "image"
    hough_dp: float = Field(1.2, ge=1)
    hough_min_distance: float = Field(40.0, gt=0)
    hough_edge_threshold: float = Field(60.0, gt=0)
    hough_votes: float = Field(30.0, gt=0)
    min_radius: int = Field(25, ge=3)
    max_radius: int = Field(55, ge=3)
    block_size: int = Field(25, ge=3, le=999)
    threshold_offset: float = 3.0
    morphology_size: int = Field(3, ge=1, le=31)
    erosions: int = Field(1, ge=0, le=20)
    dilations: int = Field(2, ge=0, le=20)
    min_area: float = Field(5.0, ge=0)
    max_area: float = Field(300.0, gt=0)

    @model_validator(mode="after")
    def _validate_ranges(self) -> Self:
        if self.min_radius > self.max_radius or self.min_area > self.max_area:
            raise ValueError("min_radius and min_area must not exceed max_radius and max_area.")
        return self


class AnnotateSpec(DataSpec, AnnotatorSettings):
    """Score the annotator's masks against a data set's ground truth."""

    result_table = "images"
    is_seeded = False

    kind: Literal["annotate"] = "annotate"

    @property
    def needs_gpu(self) -> bool:
        return False

    def get_method_name(self, parents: Sequence[Parent]) -> str:
        return "annotator"

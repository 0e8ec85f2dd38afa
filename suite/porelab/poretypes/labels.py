"""Sections with per-pixel class labels, from the rule or from the user's masks, and pixel sampling for training."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from porelab.core.context import RunContext
from porelab.core.errors import InputError, RunError
from porelab.core.runs import Run
from porelab.core.specs.base import IGNORE_INDEX
from porelab.core.specs.poretypes import CLASSES, PoreTypeSpec
from porelab.imaging.analysis.morphometry import measure_regions
from porelab.imaging.analysis.pore_detection import find_pores
from porelab.imaging.analysis.regions import find_regions
from porelab.imaging.analysis.specimen_mask import METAL_LEVEL
from porelab.imaging.datasets.loading import reopen_dataset
from porelab.imaging.types import Mask, Pixels, to_defect_mask
from porelab.poretypes.rule import apply_rule


@dataclass(frozen=True)
class LabeledSection:
    """A section's image with the class of each pixel."""

    name: str
    group: str
    raw_image: Pixels
    image: Pixels
    """The classifier's input: illumination-normalized, with `METAL_LEVEL` outside the specimen."""
    classes: Pixels
    references: dict[str, Pixels]
    """All label maps to score against, by name. `classes` is the first."""
    is_ignored: Mask | None = None
    """True on the pixels that the mask excludes from losses and scores, where every label map holds background."""

    @cached_property
    def targets(self) -> Pixels:
        """`classes`, with `IGNORE_INDEX` on the ignored pixels."""
        if self.is_ignored is None:
            return self.classes
        return np.where(self.is_ignored, np.uint8(IGNORE_INDEX), self.classes)


def iter_labeled_sections(run: Run, context: RunContext, split: str) -> Iterator[LabeledSection]:
    """Yield the labeled sections in `split` of the data of `run`. Raise `RunError` if pore detection fails on one."""
    spec = run.spec
    assert isinstance(spec, PoreTypeSpec) and spec.pixel_size_um and run.data
    samples = reopen_dataset(run.data, context.store.cache_directory).list_samples(split)
    max_sample_count = spec.train_images if split == "train" else None
    for sample in samples[:max_sample_count]:
        page, mask_classes = sample.read_section()
        is_ignored = mask_classes == IGNORE_INDEX
        mask_classes = mask_classes * ~is_ignored
        try:
            section = find_pores(page, spec)
        except InputError as error:
            raise RunError(f"{sample.name}: {error}") from None
        if spec.leave_out:
            # Excluded pixels are metal in the classifier's input, so a mask's pores there would be false labels.
            mask_classes = mask_classes * section.compute_specimen_mask()
        references = {}
        if spec.labels == "rule":
            pores = find_regions(mask_classes > 0) if run.data.masks == "binary" else section.pores
            references["rule"] = pores.rasterize_values(apply_rule(spec, measure_regions(pores, spec.pixel_size_um)))
        if run.data.masks == "classes":
            references["masks"] = mask_classes
        classes = next(iter(references.values()))
        # The paper crops out the mount. Filling it with the metal level does the same for a specimen of any shape.
        image = np.where(section.compute_specimen_mask(), section.normalized, np.uint8(METAL_LEVEL))
        yield LabeledSection(
            sample.name, sample.group, page.gray, image, classes, references, is_ignored if is_ignored.any() else None
        )


def sample_pixels(
    sections: Sequence[LabeledSection], count_per_class: int, is_balanced: bool, rng: np.random.Generator
) -> list[Pixels]:
    """Return random flat pixel indices for each of `sections`. Raise `RunError` if no section has a pore.

    If `is_balanced`, each class gets at most `count_per_class`. Otherwise the same total is sampled uniformly.
    """
    classes = np.concatenate([section.targets.ravel() for section in sections])
    if not to_defect_mask(classes).any():
        raise RunError("No training section has a pore. Inspect their overlays from `porelab pores`.")
    if is_balanced:
        pools = [np.flatnonzero(classes == class_index) for class_index in range(len(CLASSES))]
    else:
        pools = [np.flatnonzero(classes != IGNORE_INDEX)]
    count_per_pool = count_per_class * len(CLASSES) // len(pools)
    pool_samples = [rng.choice(pool, min(count_per_pool, len(pool)), replace=False) for pool in pools]
    indices = np.sort(np.concatenate(pool_samples))
    offsets = np.cumsum([0, *(section.classes.size for section in sections)])
    indices_per_section = np.split(indices, np.searchsorted(indices, offsets[1:-1]))
    return [section_indices - offset for section_indices, offset in zip(indices_per_section, offsets, strict=False)]

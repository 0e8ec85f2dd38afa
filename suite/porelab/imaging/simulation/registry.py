"""The registry of built-in simulators, and `porelab data simulate`, which writes a simulated data set as files."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from porelab.core.errors import InputError, suggest_name
from porelab.core.files import TEMPORARY_PATTERN, hash_value
from porelab.core.output_directory import OutputDirectory
from porelab.core.specs.poretypes import CLASS_COLORS
from porelab.imaging.io.encoding import convert_to_uint8, encode_png
from porelab.imaging.simulation import electron_optical, micrographs
from porelab.imaging.types import Dataset, Page, Pixels, Sample

SIMULATED_MARKER_NAME = "SIMULATED.txt"
SIMULATE_MANIFEST_NAME = ".simulate-written"


@dataclass(frozen=True)
class Simulator:
    """A deterministic generator of square images, with the number of images in each split."""

    file_prefix: str
    generate_image: Callable[[int], tuple[Pixels, ...]]
    """Takes an index, and returns the image and then its mask or class map."""
    image_counts: Mapping[str, int]
    size_px: int
    version: int
    pixel_size_um: float | None = None
    """Set only for polished sections, whose masks are class maps of pore types."""

    def build_dataset(self, name: str) -> Dataset:
        """Return a data set that generates its images on demand. Its digest depends on `name` and `version` alone."""
        splits = [split for split, image_count in self.image_counts.items() for _ in range(image_count)]
        return Dataset(
            location=name,
            digest=hash_value([name, self.version]),
            samples=tuple(self._build_sample(index, split) for index, split in enumerate(splits)),
            is_simulated=True,
            mask_kind="classes" if self.pixel_size_um else "binary",
            pixel_size_um=self.pixel_size_um,
        )

    def _build_sample(self, index: int, split: str) -> Sample:
        name = f"{split}/{self.file_prefix}-{index:03}.png"
        return Sample(
            name=name,
            split=split,
            group=name,
            height=self.size_px,
            width=self.size_px,
            read_classes=partial(self._generate_classes, index),
            read_section=partial(self._generate_section, index),
        )

    def _generate_classes(self, index: int) -> tuple[Pixels, Pixels]:
        image, labels, *_ = self.generate_image(index)
        return image, labels.astype(np.uint8)

    def _generate_section(self, index: int) -> tuple[Page, Pixels]:
        image, labels, *_ = self.generate_image(index)
        return Page(image), labels


BUILT_IN_SIMULATORS = {
    "simulated-elo": Simulator(
        file_prefix="plate",
        generate_image=lambda index: electron_optical.simulate_plate(index)[:2],
        image_counts=electron_optical.PLATE_COUNTS,
        size_px=electron_optical.PLATE_SIZE_PX,
        version=electron_optical.VERSION,
    ),
    "simulated-micrographs": Simulator(
        file_prefix="section",
        generate_image=micrographs.simulate_section,
        image_counts=micrographs.SECTION_COUNTS,
        size_px=micrographs.SECTION_SIZE_PX,
        version=micrographs.VERSION,
        pixel_size_um=micrographs.PIXEL_SIZE_UM,
    ),
}


def is_simulated(path: Path) -> bool:
    """Return whether `path` or one of its three nearest ancestors contains the marker file of simulated data."""
    resolved_path = path.resolve()
    directories = [resolved_path, *resolved_path.parents[:3]]
    return any((directory / SIMULATED_MARKER_NAME).exists() for directory in directories)


def write_simulated_dataset(kind: str, out: str | Path) -> int:
    """Write the images of the simulator `kind` as PNG files to images/ and masks/ in `out`, and return their count.

    Raise `InputError` if `kind` is unknown, or if `out` has content that is not marked as simulated.
    """
    name = kind if kind in BUILT_IN_SIMULATORS else f"simulated-{kind}"
    if name not in BUILT_IN_SIMULATORS:
        raise InputError(f"There is no simulator {kind!r}. {suggest_name(kind, BUILT_IN_SIMULATORS)}")
    output_path = Path(out)
    # A command that was killed before it wrote the marker leaves only these files.
    leftover_paths = {output_path / SIMULATE_MANIFEST_NAME, *output_path.glob(TEMPORARY_PATTERN)}
    other_paths = set(output_path.glob("*")) - leftover_paths
    if output_path.is_file() or (other_paths and not (output_path / SIMULATED_MARKER_NAME).exists()):
        raise InputError(f"{output_path} is not an empty directory. Simulated images must not mix with others.")
    output_directory = OutputDirectory(output_path, (), SIMULATE_MANIFEST_NAME)
    output_directory.write_file(
        SIMULATED_MARKER_NAME, f"These images are simulated ({name}). Keep this file with them.\n"
    )
    dataset = BUILT_IN_SIMULATORS[name].build_dataset(name)
    for sample in dataset.samples:
        page, labels = sample.read_section()
        if dataset.mask_kind == "classes":
            mask_png = encode_png(labels, CLASS_COLORS)
        else:
            mask_png = encode_png(convert_to_uint8(labels))
        output_directory.write_files({f"images/{sample.name}": encode_png(page.gray), f"masks/{sample.name}": mask_png})
    output_directory.finish_writing(delete_stale=False)
    return len(dataset.samples)

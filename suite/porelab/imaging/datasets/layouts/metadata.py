"""Reading of the text files that accompany a data set, and normalization of the class names in them."""

import csv
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from porelab.core.errors import InputError
from porelab.core.specs.base import BACKGROUND_MEANING, IGNORE_MEANING
from porelab.core.specs.poretypes import CLASSES
from porelab.imaging.datasets.layouts.pairs import Color, ImageMaskPair

IGNORE_VALUE = 255
ROBOFLOW_CLASSES_NAME = "_classes.csv"


def read_text(path: Path) -> str:
    """Return the content of the UTF-8 file `path`. Raise `InputError` if it is unreadable."""
    try:
        return path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Replace or remove it.") from None


def read_lines(path: Path) -> list[str]:
    """Return the stripped lines of `path`, without blank lines and comments."""
    return [line for line in map(str.strip, read_text(path).splitlines()) if line and not line.startswith("#")]


def read_json_object(path: Path) -> dict[str, Any]:
    """Return the JSON object in `path`; empty for another JSON value. Raise `InputError` if it is malformed."""
    with report_malformed_file(path, "JSON"):
        document = json.loads(read_text(path))
    return document if isinstance(document, dict) else {}


@contextmanager
def report_malformed_file(path: Path, format_name: str) -> Iterator[None]:
    """Convert the errors of parsing `path` inside the `with` block to an `InputError` that names `format_name`."""
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise InputError(f"{path} is not valid {format_name} ({cause}). Export it again, or remove it.") from None


def normalize_class_name(name: object) -> str:
    """Return `name` as stripped text. _background_, __ignore__ and Lack of Fusion get porelab's spelling."""
    text = str(name).strip()
    bare_name = re.sub(r"[ -]", "_", text.lower()).strip("_")
    return bare_name if bare_name in (BACKGROUND_MEANING, IGNORE_MEANING, *CLASSES) else text


def assign_class_values(names: Iterable[str]) -> dict[str, int]:
    """Return a value for each of the normalized `names`: 0 for the background, and 1, 2, ... in order for defects."""
    unique_names = dict.fromkeys(names)
    defect_names = [name for name in unique_names if name not in (BACKGROUND_MEANING, IGNORE_MEANING)]
    values = {name: value for value, name in enumerate([BACKGROUND_MEANING, *defect_names])}
    if IGNORE_MEANING in unique_names:
        values[IGNORE_MEANING] = max(IGNORE_VALUE, len(values))
    return values


def set_classes(
    pairs: Iterable[ImageMaskPair], names: Mapping[int, str] | None, colors: Mapping[Color, int] | None = None
) -> list[ImageMaskPair]:
    """Return copies of `pairs` that have the class `names` and `colors`."""
    return [replace(pair, class_names=names, class_colors=colors) for pair in pairs]


def read_roboflow_classes(paths: Sequence[Path]) -> dict[int, str] | None:
    """Return the name of each mask value from the _classes.csv files among `paths`, or None if there is none.

    Raise `InputError` if two files disagree.
    """
    names: dict[int, str] = {}
    for path in paths:
        lines = read_lines(path) if path.name == ROBOFLOW_CLASSES_NAME else []
        # The export for classification has a file of the same name, with other columns.
        if not lines or not re.match(r"pixel value\s*,", lines[0], re.IGNORECASE):
            continue
        with report_malformed_file(path, "CSV with the columns Pixel Value and Class"):
            rows = [(int(row[0]), normalize_class_name(",".join(row[1:]))) for row in csv.reader(lines[1:])]
        for value, name in rows:
            if names.setdefault(value, name) != name:
                raise InputError(
                    f"{path} names the value {value} {name!r}, but another split names it {names[value]!r}. "
                    "Export all splits together."
                )
    if not names:
        return None
    # Roboflow reserves 0 for unlabeled pixels, under several names.
    return names if BACKGROUND_MEANING in names.values() else names | {0: BACKGROUND_MEANING}

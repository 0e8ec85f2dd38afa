"""Reading and writing of review.csv, which has one row per image, where a user accepts or rejects its mask."""

import csv
import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from porelab.core.errors import InputError, suggest_name
from porelab.core.output_directory import OutputDirectory
from porelab.core.spreadsheets import read_spreadsheet

REVIEW_FILE_NAME = "review.csv"
REVIEW_COLUMNS = ["image", "accept", "coupons", "pores", "pore_pixels"]
ACCEPT_VALUES = {"", "yes", "y", "true", "1", "ok", "accept", "accepted"}
REJECT_VALUES = {"no", "n", "false", "0", "reject", "rejected"}


def write_review_file(
    output_directory: OutputDirectory, results: Sequence[Mapping[str, Any]], images_without_coupons: Iterable[str]
) -> None:
    """Merge `results` into the current review file, and reject `images_without_coupons`.

    The file's other rows, its `accept` values and any added columns are kept.
    """
    statuses = read_review_statuses(output_directory.directory)
    rows: dict[str, dict[str, Any]] = {
        row["image"]: row for _, row in _read_rows(output_directory.directory) if row["image"]
    }
    for image_name in images_without_coupons:
        # If the file already shows 0 coupons, an acceptance is the user's decision.
        if rows.get(image_name, {}).get("coupons") != "0":
            statuses[image_name] = False
    for result in results:
        rows.setdefault(result["image"], {}).update(result)
    columns = dict.fromkeys([*REVIEW_COLUMNS, *(column for row in rows.values() for column in row)])
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, list(columns))
    writer.writeheader()
    # The prefix images/ also keeps a spreadsheet program from reading a name as a formula, number or date.
    writer.writerows(
        rows[image_name]
        | {"image": f"images/{image_name}", "accept": "yes" if statuses.get(image_name, True) else "no"}
        for image_name in sorted(rows)
    )
    output_directory.write_files({REVIEW_FILE_NAME: buffer.getvalue().encode("utf-8-sig")}, is_merged=True)


def read_review_statuses(directory: Path) -> dict[str, bool]:
    """Return whether each image is accepted, by its path under images/; nothing if `directory` has no review file.

    Raise `InputError` for an unknown `accept` value or contradictory rows.
    """
    path = directory / REVIEW_FILE_NAME
    statuses: dict[str, bool] = {}
    for line_number, row in _read_rows(directory):
        image_name, accept_value = row["image"], row["accept"].lower()
        if not image_name:
            continue
        if accept_value not in ACCEPT_VALUES | REJECT_VALUES:
            raise InputError(f"{path}, line {line_number}: accept is {row['accept']!r}. Write yes or no.")
        is_accepted = accept_value in ACCEPT_VALUES
        if statuses.setdefault(image_name, is_accepted) != is_accepted:
            raise InputError(f"{path}, line {line_number}: {image_name} is both accepted and rejected. Keep one row.")
    return statuses


def find_rejected_images(directory: Path, image_names: Iterable[str]) -> set[str]:
    """Return those of `image_names` that the review file in `directory` rejects, compared case-insensitively.

    Raise `InputError` for a rejection that matches no image, because the intended image would be trained on.
    """
    names_by_lowercase = {name.lower(): name for name in image_names}
    rejected_names = [name for name, is_accepted in read_review_statuses(directory).items() if not is_accepted]
    for name in rejected_names:
        if name.lower() not in names_by_lowercase:
            hint = suggest_name(name, list(names_by_lowercase)) if len(names_by_lowercase) < 10_000 else ""
            raise InputError(
                f"{directory / REVIEW_FILE_NAME} rejects {name!r}, which matches no image in this data set. "
                f"{hint[:200]} Correct or delete that row."
            )
    return {names_by_lowercase[name.lower()] for name in rejected_names}


def _read_rows(directory: Path) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield each line number and row, with `image` relative to images/."""
    path = directory / REVIEW_FILE_NAME
    if not path.exists():
        return
    spreadsheet = read_spreadsheet(
        path, lambda header: {"image", "accept"} <= set(map(str.lower, header)), "the columns image and accept"
    )
    columns = [column.lower() if column.lower() in REVIEW_COLUMNS else column for column in spreadsheet.header]
    for line_number, cells in spreadsheet.rows:
        row = dict(zip(columns, cells, strict=True))
        yield line_number, row | {"image": row["image"].replace("\\", "/").removeprefix("images/")}

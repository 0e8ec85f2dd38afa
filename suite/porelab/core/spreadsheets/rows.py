"""Finds the header and data rows of a CSV or xlsx file, among titles, summary rows and other worksheets."""

import csv
import io
import math
import re
import zipfile
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from porelab.core.errors import InputError, join_truncated
from porelab.core.spreadsheets.cells import NumericCell, normalize_text, parse_quantity

HEADER_SEARCH_ROW_COUNT = 100
DELIMITERS = ",;\t|"
ZERO_WIDTH_CHARACTERS = "\0\u200b\u200e\u200f\u2060\ufeff"
SUMMARY_LABEL_PATTERN = re.compile(
    r"(.* )?(sub-?)?totals?( .*)?|(overall )?(sum|mean|average|avg|median)( values?)?( \(.*\))?|count|\u03c3"
    r"|std?\.? ?dev|standard deviation|summe|gesamt|mittelwert|moyenne|totale|合计|合計|总计|平均值?"
)
# These also name samples, so they are statistics only directly below another summary row.
DEVIATION_LABELS = ("sd", "s.d", "std")
EXTREME_FUNCTIONS: dict[str, Callable[[list[float]], float]] = {"min": min, "minimum": min, "max": max, "maximum": max}
MIN_AGGREGATE_COLUMN_COUNT = 3

NumberedRow = tuple[int, list[str]]
"""A line number, and the cells of that line."""


class MissingHeaderError(InputError):
    """No row of a file is the expected header. `candidate_rows` are the rows that were tested."""

    candidate_rows: list[list[str]]


@dataclass(frozen=True)
class Spreadsheet:
    """One table of a CSV or xlsx file, with every cell as a stripped string."""

    path: Path
    header: list[str]
    rows: list[NumberedRow]
    """The non-empty data rows, each with as many cells as `header`."""
    is_comma_delimited: bool
    warnings: list[str]
    """A sentence for each part of the file that resembles data and is not in `rows`."""


class _Candidate(NamedTuple):
    """One worksheet (with an empty `delimiter`), or a text file under one delimiter (with an empty `title`)."""

    rows: Iterator[NumberedRow]
    delimiter: str = ""
    title: str = ""


def read_spreadsheet(path: Path, is_header: Callable[[list[str]], bool], header_description: str) -> Spreadsheet:
    """Return the first table in the file at `path` whose header row satisfies `is_header`, without summary rows.

    Raise `InputError` if the file is unreadable, and `MissingHeaderError` if it has no such row; `header_description`
    describes the expected header in that message.
    """
    read_candidates = _read_worksheets if path.suffix.lower() in (".xlsx", ".xlsm") else _read_csv_candidates
    tested_rows: list[list[str]] = []

    def find_header(candidate: _Candidate) -> list[str] | None:
        for _, cells in islice(candidate.rows, HEADER_SEARCH_ROW_COUNT):
            tested_rows.append(cells)
            if is_header(cells):
                return cells
        return None

    try:
        with closing(read_candidates(path)) as candidates:
            for candidate in candidates:
                if header := find_header(candidate):
                    header, rows = _read_data_rows(path, header, candidate)
                    rows, warnings = _drop_summary_rows(path, rows)
                    if titles := [repr(other.title) for other in candidates if other.title and find_header(other)]:
                        warnings.append(
                            f"{path}: only the worksheet {candidate.title!r} is read, and not {join_truncated(titles)}."
                        )
                    return Spreadsheet(path, header, rows, candidate.delimiter == ",", warnings)
    except UnicodeDecodeError:
        raise InputError(f'{path} is not UTF-8 text. Save it as "CSV UTF-8", or as xlsx.') from None
    except (OSError, csv.Error, zipfile.BadZipFile) as error:
        raise InputError(f"{path} cannot be read: {error}.") from None
    cause = "" if any(map(any, tested_rows)) else "is empty. It "
    header_error = MissingHeaderError(f"{path} {cause}needs a header row with {header_description}.")
    header_error.candidate_rows = tested_rows
    raise header_error


def _read_data_rows(path: Path, header: list[str], candidate: _Candidate) -> tuple[list[str], list[NumberedRow]]:
    """Return `header` and the remaining rows of `candidate`, padded to the same length."""
    rows = [(line_number, cells) for line_number, cells in candidate.rows if any(cells) and cells != header]
    if candidate.delimiter:
        rows = [(line_number, cells) for line_number, cells in rows if not cells[0].startswith("```")]
        for line_number, cells in rows:
            _validate_csv_row(f"{path}, line {line_number}", header, cells, candidate.delimiter)
        column_count = len(header)
    else:
        column_count = max([len(header), *(len(cells) for _, cells in rows)])
    padding = [""] * column_count
    return (header + padding)[:column_count], [(number, (cells + padding)[:column_count]) for number, cells in rows]


def _validate_csv_row(error_context: str, header: list[str], cells: list[str], delimiter: str) -> None:
    """Raise `InputError` if a stray delimiter has shifted `cells`, or a stray quote has merged rows into one cell."""
    # If each line ends with a delimiter, a shifted row's last value is under the empty last heading.
    if len(cells) > len(header) and any(cells[len(header) - (not header[-1]) :]):
        raise InputError(
            f"{error_context}: there are more cells than columns. "
            f"Is there a decimal comma, or a text with {delimiter!r}, without quotes?"
        )
    continuation_lines = (line for cell in cells if "\n" in cell for line in cell.split("\n")[1:])
    if any(line.count(delimiter) >= max(2, len(header) - 1) for line in continuation_lines):
        raise InputError(f'{error_context}: a cell contains whole rows. Close or remove its opening quote (").')


def _drop_summary_rows(path: Path, rows: list[NumberedRow]) -> tuple[list[NumberedRow], list[str]]:
    """Return the `rows` that are not a total, mean or other statistic, and a warning if any row is one."""
    data_rows: list[NumberedRow] = []
    descriptions = []
    is_summary = False
    for line_number, cells in rows:
        first_cell = next(filter(None, cells))
        label = normalize_text(first_cell).strip(" .:*")
        if re.search(r"\.(?!dev)[a-z]\w{1,3}$", label):  # a file name
            is_summary = False
        elif label in EXTREME_FUNCTIONS:  # also the corners of an experimental design
            is_summary = _is_aggregate_row(cells, data_rows, EXTREME_FUNCTIONS[label])
        elif label not in DEVIATION_LABELS:
            # A sum may have any label or none. The third row of a linear series is a sum too.
            may_be_sum = line_number == rows[-1][0] and len(data_rows) > 2
            has_summary_label = bool(SUMMARY_LABEL_PATTERN.fullmatch(label))
            is_summary = has_summary_label or (may_be_sum and _is_aggregate_row(cells, data_rows, sum))
        if is_summary:
            descriptions.append(f"line {line_number} ({first_cell!r})")
        else:
            data_rows.append((line_number, cells))
    if not descriptions or not data_rows:
        return rows, []
    return data_rows, [f"{path}: summary rows are not read: {join_truncated(descriptions)}."]


def _is_aggregate_row(cells: list[str], rows: list[NumberedRow], aggregate: Callable[[list[float]], float]) -> bool:
    """Return whether each number in `cells` is the `aggregate` of its column in `rows`, under one decimal mark."""

    def parse_value(cell: str, mark: str) -> float | None:
        quantity = parse_quantity(cell)
        if quantity is None or quantity.unit:
            return None
        return quantity.values_by_decimal_mark.get("." if isinstance(cell, NumericCell) else mark)

    def matches_column(column_index: int, expected_value: float, mark: str) -> bool:
        values = [value for _, row in rows if (value := parse_value(row[column_index], mark))]
        return len(values) > 1 and math.isclose(aggregate(values), expected_value, rel_tol=1e-4)

    for mark in ".,":
        numbers = {index: value for index, cell in enumerate(cells) if (value := parse_value(cell, mark))}
        if len(numbers) >= MIN_AGGREGATE_COLUMN_COUNT and all(matches_column(*item, mark) for item in numbers.items()):
            return True
    return False


def _remove_padding(cell: str) -> str:
    return cell.strip().strip(ZERO_WIDTH_CHARACTERS).strip()


def _read_csv_candidates(path: Path) -> Generator[_Candidate]:
    """Yield the file at `path` as parsed with each of `DELIMITERS`."""
    text = path.read_text(encoding="utf-8-sig")

    def parse_rows(delimiter: str) -> Iterator[NumberedRow]:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=delimiter != "\t")
        line_number = 1
        for cells in reader:
            # A spreadsheet application that used the wrong delimiter saves a line as one quoted cell.
            if len(cells) == 1 and delimiter in cells[0]:
                cells = next(csv.reader([cells[0].replace("\n", " ")], delimiter=delimiter))
            yield line_number, list(map(_remove_padding, cells))
            line_number = reader.line_num + 1

    for delimiter in DELIMITERS:
        yield _Candidate(parse_rows(delimiter), delimiter=delimiter)


def _read_worksheets(path: Path) -> Generator[_Candidate]:
    """Yield each worksheet of the workbook at `path`, the visible ones first."""
    import openpyxl

    try:
        workbook = openpyxl.load_workbook(path, read_only=True, data_only=True)
    except KeyError:
        raise InputError(f"{path} is a ZIP archive, but not a workbook. Save it as xlsx.") from None
    with closing(workbook):
        for worksheet in sorted(workbook.worksheets, key=lambda worksheet: worksheet.sheet_state != "visible"):
            # Some exporters store a range that is too small, and openpyxl would stop there.
            worksheet.reset_dimensions()
            text_rows = (list(map(_format_workbook_cell, row)) for row in worksheet.iter_rows())
            yield _Candidate(enumerate(text_rows, start=1), title=worksheet.title)


def _format_workbook_cell(cell: Any) -> str:
    """Return the text of the openpyxl `cell`. A percentage is stored as a fraction, and returned as displayed."""
    if type(cell.value) in (int, float):
        is_percentage = "%" in re.sub(r'"[^"]*"|\\.', "", cell.number_format)
        return NumericCell(f"{100 * cell.value:.15g}%" if is_percentage else cell.value)
    text = "" if cell.value is None else _remove_padding(str(cell.value))
    return text.removesuffix(" 00:00:00") if cell.data_type == "d" else text

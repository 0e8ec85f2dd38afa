"""Parsing of the text, number and unit in one spreadsheet cell."""

import re
import unicodedata
from dataclasses import dataclass
from typing import Any

# Numbers get these replacements instead of NFKC, which would turn "10³" into "103".
NUMBER_TRANSLATION = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | {0x2212: ord("-"), 0x2019: ord("'")}
QUANTITY_PATTERN = re.compile(r"([+-]?[.,]?\d(?:[\d.,]|[\s']\d)*(?:[eE][+-]?\d+)?)\s*((?:[^\W\d_²³¹]|%|[㎛-㎾]).*)?")
NUMBER_PATTERNS_BY_DECIMAL_MARK = {
    mark: re.compile(rf"[+-]?(\d*[{mark}]?\d*([eE][+-]?\d+)?|[1-9]\d{{0,2}}([{separator}\s']\d{{3}})+([{mark}]\d*)?)")
    for mark, separator in (".,", ",.")
}
UNIT_REPLACEMENTS = {
    r"^[(\[] ?| ?[)\]]$|\^": "",
    r"micro(ns?|met(er|re)s?)": "um",
    r"millimet(er|re)s?": "mm",
    r"kilowatts?": "kw",
    r"watts?": "w",
    r"sec(onds?)?": "s",
    r"percent": "%",
    r"[ ·⋅.*]?(s|min) ?-1$": r"/\1",
    r" per | ?/ ?| ": "/",
    r"^[-/1]$": "",
}


class NumericCell(str):
    """The text of a cell that an xlsx file stores as a number. Its decimal mark is a point in every locale."""

    __slots__ = ()


@dataclass(frozen=True)
class Quantity:
    """A number, and the normalized unit that follows it in its cell ("" if none does)."""

    values_by_decimal_mark: dict[str, float]
    """The value under each decimal mark with which the number is valid."""
    unit: str

    @property
    def is_ambiguous(self) -> bool:
        """Whether the value depends on the decimal mark, as that of "1.234" does."""
        return len(set(self.values_by_decimal_mark.values())) > 1


def parse_quantity(cell: str) -> Quantity | None:
    """Return the number and unit in `cell`, or None if it has anything else."""
    match = QUANTITY_PATTERN.fullmatch(cell.translate(NUMBER_TRANSLATION))
    if not match:
        return None
    values = {
        mark: float(re.sub(rf"[^\d{mark}eE+-]", "", match[1]).replace(mark, "."))
        for mark in ("." if isinstance(cell, NumericCell) else ".,")
        if NUMBER_PATTERNS_BY_DECIMAL_MARK[mark].fullmatch(match[1])
    }
    return Quantity(values, normalize_unit(match[2]) if match[2] else "") if values else None


def normalize_text(text: str) -> str:
    """Return `text` for comparison: in lower case and NFKC, with single spaces, and without invisible characters."""
    words = unicodedata.normalize("NFKC", text).casefold().split()
    visible_text = "".join(filter(str.isprintable, " ".join(words)))
    return re.sub("[\u2010-\u2015\u2212]", "-", visible_text).replace("\N{GREEK SMALL LETTER MU}", "u").strip()


def normalize_unit(text: str) -> str:
    """Return the canonical spelling of the unit `text`, such as "mm/s" for "[mm s^-1]", and "" for "-"."""
    unit = normalize_text(text)
    for pattern, replacement in UNIT_REPLACEMENTS.items():
        unit = re.sub(pattern, replacement, unit)
    return unit


def escape_formula(cell: Any) -> Any:
    """Return `cell`, with a leading apostrophe if a spreadsheet application would evaluate it as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell

"""Readers of CSV and xlsx files: `cells` parses one cell, `rows` finds the table, and `columns` interprets it."""

from porelab.core.spreadsheets.cells import escape_formula
from porelab.core.spreadsheets.rows import read_spreadsheet

__all__ = ["escape_formula", "read_spreadsheet"]

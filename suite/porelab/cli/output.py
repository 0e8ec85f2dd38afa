"""Text output of the commands. Results go to standard output; warnings, errors and progress to standard error."""

import shutil
import sys
import textwrap
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from typer import Exit

if TYPE_CHECKING:
    from porelab.report.formatting.table import Table

LOG_INTERVAL_S = 30


def print_warnings(messages: Iterable[str | None]) -> None:
    """Print each of `messages` as a warning, skipping None and empty strings."""
    for message in filter(None, messages):
        print(f"warning: {message}", file=sys.stderr)


def exit_with_errors(error_messages: Sequence[str]) -> None:
    """Print `error_messages` and raise `Exit` with code 2, or with code 0 if there are none."""
    for message in error_messages:
        print(f"error: {message}", file=sys.stderr)
    raise Exit(2 if error_messages else 0)


@contextmanager
def show_progress_bar(description: str) -> Iterator[Callable[[int, int], None]]:
    """Yield a callback that takes the completed and total counts, and shows them under `description`.

    It draws a bar on a terminal, and otherwise prints at most one line every `LOG_INTERVAL_S`.
    """
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as display:
        task_id = display.add_task(description)
        last_log_time = time.monotonic()

        def update_progress(completed_count: int, total_count: int) -> None:
            nonlocal last_log_time
            display.update(task_id, completed=completed_count, total=total_count)
            if display.disable and time.monotonic() - last_log_time > LOG_INTERVAL_S:
                last_log_time = time.monotonic()
                print(f"{description}: {completed_count / total_count:.0%}", file=sys.stderr)

        yield update_progress


def format_columns(rows: Sequence[Sequence[object]], left_aligned_count: int | None = None) -> str:
    """Return `rows` as aligned columns, without truncating any cell.

    The first `left_aligned_count` columns (by default, all) are left-aligned, and the others right-aligned.
    """
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if left_aligned_count is None or index < left_aligned_count else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in cells
    )


def print_table(table: Table) -> None:
    """Print the title, cells and caption of `table`, wrapping the caption to the terminal's width."""
    body = format_columns([list(table.text.columns), *table.text.to_numpy().tolist()], table.label_column_count)
    caption = textwrap.fill(table.caption, min(110, shutil.get_terminal_size().columns))
    print(f"\n{table.title}\n\n{body}\n\n{caption}")

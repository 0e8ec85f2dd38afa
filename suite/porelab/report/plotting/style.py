"""The style and encoding of all figures. The colors are Okabe and Ito's palette, which suits color-blind readers."""

import io
from dataclasses import dataclass
from typing import Any, Literal

from matplotlib import rc_context
from matplotlib.figure import Figure

LINE_COLORS = ("#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9")
BLUE, ORANGE, GREEN, VERMILION, PURPLE, SKY_BLUE = LINE_COLORS
CLASS_PLOT_COLORS = ("#777777", VERMILION, SKY_BLUE, "#d9c400")
MARKERS = "osD^vP"
DPI = 130


@dataclass(frozen=True)
class ReportFigure:
    """A figure with its caption. `name` is the stem of its file names."""

    name: str
    caption: str
    figure: Figure


def create_figure(width_in: float, height_in: float, layout: Literal["constrained"] | None = "constrained") -> Figure:
    """Return an empty figure of `width_in` by `height_in` inches."""
    return Figure((width_in, height_in), DPI, layout=layout)


def encode_figure(figure: Figure, file_format: str) -> bytes:
    """Return `figure` encoded in `file_format` ("png" or "pdf"). This freezes its layout."""
    buffer = io.BytesIO()
    # Without a creation date, a PDF has the same bytes each time.
    options: dict[str, Any] = (
        {"metadata": {"CreationDate": None}} if file_format == "pdf" else {"pil_kwargs": {"compress_level": 3}}
    )
    with rc_context({"pdf.fonttype": 42}):  # Journals reject the default Type 3 fonts.
        figure.savefig(buffer, format=file_format, **options)
    figure.set_layout_engine("none")  # The next format reuses the computed layout.
    return buffer.getvalue()

"""Parsing of review.csv."""

import pytest

from porelab import InputError
from porelab.imaging.datasets.review import read_review_statuses


@pytest.mark.parametrize(
    "content",
    [
        "\ufeffimage;accept\r\nimages/a.png;NO\r\n\r\nimages\\b.png;yes\r\n;\r\n",
        "My review\n\nAccept\tImage\nFALSE\ta.png\n\tb.png\n",
    ],
)
def test_read_review_statuses_accepts_files_saved_by_spreadsheet_programs(tmp_path, content):
    (tmp_path / "review.csv").write_text(content)
    assert read_review_statuses(tmp_path) == {"a.png": False, "b.png": True}


def test_read_review_statuses_reports_the_line_of_an_unknown_accept_value(tmp_path):
    (tmp_path / "review.csv").write_text("image,accept\na.png,yes\nb.png,maybe\n")
    with pytest.raises(InputError, match="line 3: accept is 'maybe'"):
        read_review_statuses(tmp_path)

"""Tests of the TOML reader behind job, site and material files."""

import pytest

from porelab import InputError
from porelab.core.jobs import Resources
from porelab.core.settings import read_toml, validate_settings


def test_non_breaking_spaces_and_code_fences_are_ignored_only_outside_strings(tmp_path):
    text = (
        "```toml\n# it's pasted\na\xa0=\u3000\"x\\\"\xa0y\"\nb = ['\xa0',\u200b1]\n"
        "c = '''\n```\n\xa0'''\n\xa0\xa0d = 2\n```\n"
    )
    (tmp_path / "job.toml").write_text(text, encoding="utf-8")
    assert read_toml(tmp_path / "job.toml") == {"a": 'x"\xa0y', "b": ["\xa0", 1], "c": "```\n\xa0", "d": 2}


@pytest.mark.parametrize(
    ("line", "expected_hint"),
    [
        ("name = \u201ctrial\u201d", "straight quotes"),
        ("name = trial", "straight quotes"),
        ("name \uff1d 1", "full-width"),
        ('path = "C:\\Users"', "forward slashes"),
        ("hours = 1,5", "decimal point"),
        ("hours = 2 h", "no unit"),
        ("optional = True", "true or false"),
        ("hours =", "Add a value"),
        ("hours: 2", "key = value"),
        ("first = 2", "only once"),
    ],
)
def test_syntax_error_quotes_the_line_and_gives_its_fix(tmp_path, line, expected_hint):
    (tmp_path / "job.toml").write_text(f"first = 1\n{line}\nlast = 1\n", encoding="utf-8")
    with pytest.raises(InputError, match=expected_hint) as error_info:
        read_toml(tmp_path / "job.toml")
    assert repr(line) in str(error_info.value)


def test_quoted_number_is_rejected_with_its_fix():
    with pytest.raises(InputError, match=r"but it is '1\.5'\. Remove the quotes"):
        validate_settings(Resources, {"hours": "1.5"}, "job.toml")

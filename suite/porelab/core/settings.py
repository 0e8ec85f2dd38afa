"""Base classes for stored records and user settings, and the lookup, parsing and validation of TOML files."""

import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from porelab.core.errors import InputError, suggest_name

SHIPPED_DIRECTORY = Path(__file__).parents[1] / "shipped"
NONSTANDARD_SPACE_PATTERN = re.compile("[\u00a0\u2000-\u200b\u202f\u205f\u2060\u3000\ufeff]")
TOML_STRING_OR_COMMENT_PATTERN = re.compile(
    r'''("""(?:\\.|[^\\])*?"{3,5}|'{3}.*?'{3,5}|"(?:\\.|[^"\\\n])*"|'[^'\n]*'|#[^\n]*)''', re.DOTALL
)
UNQUOTED_TYPE_ERRORS = ("int_type", "float_type", "bool_type")
# The first pattern that occurs in an invalid line gives the hint.
TOML_HINTS_BY_PATTERN = {
    "[\u2018-\u201f\u00ab\u00bb]": 'Text needs straight quotes ("name").',
    "[\uff01-\uff5e\u2010-\u2015\u2212]": "Replace its full-width character or typographic dash with the ASCII one.",
    r"\\": "A path needs forward slashes.",
    r"=\s*[+-]?[\d.]+[,' ]\d": "A number needs a decimal point and no thousands separator, and a list needs brackets.",
    r"=\s*(True|TRUE|False|FALSE|yes|no)\b": "Write true or false.",
    r"=\s*(#|$)": "Add a value, or delete the line.",
    r"^[\w.-]+\s*:": "Write key = value.",
    r"=\s*[\d.]+\s*[^\d\s.#eE_]": "A number takes no unit, and text needs quotes.",
    r"=[\s\[]*(?!true|false)[A-Za-z/~$]": 'Text needs straight quotes ("name").',
}


class Record(BaseModel):
    """A frozen value that porelab writes and reads back as JSON."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    @classmethod
    def model_rebuild(cls, **options: Any) -> bool | None:
        # A deferred build reads its caller's local variables, and within a comprehension that crashes Python 3.13.0.
        options["_parent_namespace_depth"] = 0
        return super().model_rebuild(**options)


class Settings(Record):
    """A TOML table written by a user. Unknown keys and values of the wrong type are rejected."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, table: Any) -> Any:
        if isinstance(table, dict) and (unknown_keys := table.keys() - cls.model_fields.keys()):
            key = min(unknown_keys)
            raise ValueError(f"unknown key {key!r}. {suggest_name(key, cls.model_fields)}")
        return table


def validate_settings[S: Settings](settings_class: type[S], table: Mapping[str, Any], error_context: str) -> S:
    """Return `table` as an instance of `settings_class`.

    Raise `InputError` for the first invalid key, with `error_context` as the prefix of the message.
    """
    try:
        return settings_class.model_validate(table)
    except ValidationError as error:
        first_error = error.errors()[0]
        key = ".".join(map(str, first_error["loc"]))
        if first_error["type"] == "missing":
            raise InputError(f"{error_context}: the key {key!r} is missing.") from None
        if first_error["type"] == "value_error":
            cause = str(first_error["ctx"]["error"])
        else:
            cause = f"{first_error['msg'].replace('Input should', 'should')}, but it is {first_error['input']!r}."
            is_quoted = isinstance(first_error["input"], str) and first_error["type"] in UNQUOTED_TYPE_ERRORS
            if is_quoted and isinstance(parse_override_value(first_error["input"]), int | float):
                cause += " Remove the quotes."
        raise InputError(": ".join(filter(None, [error_context, key, cause]))) from None


def find_settings_file(name_or_path: str | Path, subdirectory: str, file_description: str) -> Path:
    """Return `name_or_path` if it is a file, or else the shipped file of that name in `subdirectory`.

    Raise `InputError` if there is neither. `file_description` names the type of file in that message.
    """
    path = Path(name_or_path).expanduser()
    if path.is_file():
        return path
    shipped_paths = {
        shipped_path.stem: shipped_path for shipped_path in (SHIPPED_DIRECTORY / subdirectory).glob("*.toml")
    }
    if str(name_or_path) in shipped_paths:
        return shipped_paths[str(name_or_path)].resolve()
    raise InputError(
        f"{name_or_path} is neither a file nor a shipped {file_description}. {suggest_name(path.stem, shipped_paths)}"
    )


def read_toml(path: Path) -> dict[str, Any]:
    """Parse the TOML file at `path`. Raise `InputError` if it is unreadable or invalid.

    Text that was pasted from a web page may have non-breaking spaces and a Markdown code fence. Both are ignored
    outside strings.
    """
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it with the encoding UTF-8.") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    # The split has the strings and comments at its odd indices.
    parts = TOML_STRING_OR_COMMENT_PATTERN.split(text)
    parts[::2] = [re.sub(r"(?m)^```\w* *$", "", NONSTANDARD_SPACE_PATTERN.sub(" ", part)) for part in parts[::2]]
    text = "".join(parts)
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.{_explain_toml_error(text, str(error))}") from None


def _explain_toml_error(text: str, error_message: str) -> str:
    """Return sentences that quote the line of `text` at which `error_message` points, and give its likely fix."""
    # `TOMLDecodeError.lineno` needs Python 3.14.
    match = re.search(r"at line (\d+)", error_message)
    line = (text.split("\n")[int(match[1]) - 1] if match else text.rstrip().rpartition("\n")[2]).strip()
    if error_message.startswith("Cannot"):
        hint = "A key or [table] may occur only once."
    else:
        hint = next((hint for pattern, hint in TOML_HINTS_BY_PATTERN.items() if re.search(pattern, line)), "")
    return f" The line is {line!r}. {hint}".rstrip()


def parse_override_value(text: str) -> Any:
    """Parse the VALUE of `--set KEY=VALUE` as TOML. Invalid TOML is a string, so a bare word needs no quotes."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        if text.startswith("[") and text.endswith("]"):
            return [parse_override_value(part.strip()) for part in text[1:-1].split(",")]
        return text

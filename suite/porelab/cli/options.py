"""Arguments and options that several commands share, and the parsers of their values."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from porelab.core.errors import InputError

JOB_HELP = "A job file, or the name of a shipped job."

JobArgument = Annotated[str, Argument(metavar="JOB", help=JOB_HELP)]
OptionalJobArgument = Annotated[
    str | None, Argument(metavar="[JOB]", help=f"{JOB_HELP} By default, all jobs in the store.")
]
StoreOption = Annotated[Path, Option("--store", metavar="DIR", help="The directory of results.")]
SiteOption = Annotated[str | None, Option("--site", metavar="SITE", help="A site file, or the name of a shipped site.")]
DataOption = Annotated[
    list[str] | None, Option("--data", metavar="NAME=PATH", help="The path of one of the job's data sets.")
]
SetOption = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Override a setting.")]
JsonOption = Annotated[bool, Option("--json", help="Print JSON.")]
OutputDirectoryOption = Annotated[Path, Option("--out", metavar="DIR", help="The output directory.")]

DEFAULT_STORE = Path("results")


def parse_data_paths(arguments: list[str] | None) -> dict[str, str]:
    """Return the path of each data set in the NAME=PATH `arguments`. Raise `InputError` for a malformed one."""
    return _parse_key_value_pairs(arguments, "--data", "NAME=PATH")


def parse_overrides(arguments: list[str] | None, flag: str = "--set") -> dict[str, Any]:
    """Return the typed values of the KEY=VALUE `arguments`. Raise `InputError`, naming `flag`, for a malformed one."""
    from porelab.core.settings import parse_override_value

    return {
        key: parse_override_value(value) for key, value in _parse_key_value_pairs(arguments, flag, "KEY=VALUE").items()
    }


def _parse_key_value_pairs(arguments: list[str] | None, flag: str, expected_format: str) -> dict[str, str]:
    pairs = {}
    for argument in arguments or ():
        key, _, value = argument.partition("=")
        if not key.strip() or not value:
            raise InputError(f"{flag} {argument}: expected {expected_format}.")
        pairs[key.strip()] = value
    return pairs

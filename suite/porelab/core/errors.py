"""porelab's exception classes, and helpers that format their messages."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches


class InputError(Exception):
    """Invalid user input. The message names the input, the cause and the fix."""


class RunError(Exception):
    """A run cannot continue. The message is complete without a traceback."""


class ClaimLostError(Exception):
    """Another process has claimed this run, so this process must not write to it again."""


def suggest_name(name: str, valid_names: Iterable[str]) -> str:
    """Return a sentence with the closest match for `name` in `valid_names`, or with all of them if none is close."""
    names = sorted(valid_names)
    close_matches = get_close_matches(name.lower(), names, n=1)
    return f"Did you mean {close_matches[0]!r}?" if close_matches else f"Choose from: {', '.join(names) or '(none)'}."


def join_truncated(items: Sequence[str], separator: str = ", ", limit: int = 5) -> str:
    """Join the first `limit` of `items` with `separator`, followed by "and N more" if there are more."""
    remainder = [f"and {len(items) - limit} more"] if len(items) > limit else []
    return separator.join([*items[:limit], *remainder])

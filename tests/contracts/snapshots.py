"""Compares public and stored names with the JSON snapshots in tests/fixtures/contracts.

After an intended change, regenerate the snapshots and review their diff:

    PORELAB_UPDATE_SNAPSHOTS=1 .venv/bin/pytest tests/contracts -m ""

A refactoring changes no snapshot. A changed run id, or a removed or renamed key, breaks existing stores or programs.
"""

import difflib
import json
import os

import pytest

from tests.helpers import REPOSITORY

SNAPSHOT_DIRECTORY = REPOSITORY / "tests" / "fixtures" / "contracts"
UPDATE_VARIABLE = "PORELAB_UPDATE_SNAPSHOTS"
MAX_DIFF_LINES = 80


def assert_matches_snapshot(snapshot_name, actual):
    """Compare `actual` with the snapshot. The order of list items is significant; the order of keys is not."""
    path = SNAPSHOT_DIRECTORY / f"{snapshot_name}.json"
    actual_text = json.dumps(actual, indent=1, sort_keys=True) + "\n"
    if os.environ.get(UPDATE_VARIABLE) == "1":
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(actual_text)
    expected_lines, actual_lines = path.read_text().splitlines(), actual_text.splitlines()
    if diff := list(difflib.unified_diff(expected_lines, actual_lines, "expected", "actual", lineterm="")):
        header = f"Snapshot {snapshot_name} differs. If that is intended, rerun with {UPDATE_VARIABLE}=1."
        pytest.fail("\n".join([header, *diff[:MAX_DIFF_LINES]]), pytrace=False)

"""Detection of copies of one run whose results differ between stores."""

from collections import defaultdict

import pyarrow as pa

from porelab.core.storage.schemas import SCHEMAS
from porelab.core.storage.table_loading import CompletedRuns

# `runs` holds times and hardware, and `previews` is derived from the other tables' predictions.
RESULT_TABLES = [table for table in SCHEMAS if table not in ("runs", "previews")]
BATCH_RUN_COUNT = 200


class ConflictingRunWarning(UserWarning):
    """Two stores hold different results under one run id."""


def find_differing_tables(first: CompletedRuns, second: CompletedRuns, run_ids: list[str]) -> dict[str, list[str]]:
    """Return, for each of `run_ids`, the tables in which both `first` and `second` have rows and the rows differ."""
    differing_tables = defaultdict(list)
    for table in RESULT_TABLES:
        for start in range(0, len(run_ids), BATCH_RUN_COUNT):
            batch_ids = run_ids[start : start + BATCH_RUN_COUNT]
            first_rows, second_rows = (
                copy.read_rows(table, run_ids=batch_ids).sort_by("run_id") for copy in (first, second)
            )
            if first_rows.equals(second_rows):
                continue
            first_groups, second_groups = _group_rows(first_rows), _group_rows(second_rows)
            for run_id in sorted(first_groups.keys() & second_groups.keys()):
                if first_groups[run_id] != second_groups[run_id]:
                    differing_tables[run_id].append(table)
    return differing_tables


def _group_rows(rows: pa.Table) -> dict[str, list[str]]:
    """Return each run's rows as strings, in which NaN equals NaN."""
    groups = defaultdict(list)
    for row in rows.to_pylist():
        groups[row["run_id"]].append(repr(row))
    return groups

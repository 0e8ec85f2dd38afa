"""`porelab collect`: merging the runs of several stores into one Parquet file per table."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import product
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from porelab.core.errors import InputError
from porelab.core.files import open_atomically
from porelab.core.jobs import Job, load_jobs
from porelab.core.storage.conflicts import ConflictingRunWarning, find_differing_tables
from porelab.core.storage.run_state import read_failure
from porelab.core.storage.schemas import PARQUET_WRITE_OPTIONS, SCHEMAS, UNFINISHED_SCHEMA, build_run_row
from porelab.core.storage.store import Store
from porelab.core.storage.table_loading import CompletedRuns, get_collected_path, read_parquet_files

BATCH_RUN_COUNT_BY_TABLE = {"previews": 50}
DEFAULT_BATCH_RUN_COUNT = 2000


def collect_stores(sources: Iterable[str | Path] = (), store: str | Path | Store = "results") -> dict[str, int]:
    """Write `tables/NAME.parquet` in `store`, with its completed runs and those of `sources`, each run once.

    Return the row count of each table. Weights are not copied. If any file is corrupt, raise `InputError` and change
    nothing. Of several copies of a run, that of `store` is used, or else that of the first source. Each unused copy
    with different results is reported as a `ConflictingRunWarning`.
    """
    source_stores = [Store.from_path(source, must_exist=True) for source in sources]
    target_store = Store.from_path(store, must_exist=not source_stores)
    selections, selected_ids = _select_run_copies([target_store, *source_stores])
    unfinished_rows = {
        row["run_id"]: row
        for merged_store in (*source_stores, target_store)
        for row in list_unfinished_runs(merged_store, load_jobs(merged_store), selected_ids)
    }

    row_counts, error_messages = dict.fromkeys(SCHEMAS, 0), []
    # The files are renamed in reverse order, so `runs` goes last: other rows count only once their run is in it.
    with ExitStack() as exit_stack:

        def open_writer(table: str, schema: pa.Schema) -> pq.ParquetWriter:
            file = exit_stack.enter_context(open_atomically(get_collected_path(target_store, table)))
            return exit_stack.enter_context(pq.ParquetWriter(file, schema, **PARQUET_WRITE_OPTIONS))

        for table, schema in SCHEMAS.items():
            writer = open_writer(table, schema)
            batch_run_count = BATCH_RUN_COUNT_BY_TABLE.get(table, DEFAULT_BATCH_RUN_COUNT)
            for completed_runs, runs in selections:
                for start in range(0, len(runs), batch_run_count):
                    try:
                        rows = completed_runs.read_validated_rows(table, runs.slice(start, batch_run_count))
                    except InputError as error:
                        error_messages.append(str(error))
                        continue
                    if len(rows):
                        writer.write_table(rows.cast(schema))
                        row_counts[table] += len(rows)
        if error_messages:
            raise InputError("\n".join(dict.fromkeys(error_messages)))
        unfinished_table = pa.Table.from_pylist(list(unfinished_rows.values()), UNFINISHED_SCHEMA)
        open_writer("unfinished", UNFINISHED_SCHEMA).write_table(unfinished_table)
    return row_counts


def _select_run_copies(stores: Sequence[Store]) -> tuple[list[tuple[CompletedRuns, pa.Table]], set[str]]:
    """Return the runs to read from each of `stores`, and all their ids.

    A complete trial takes precedence over a copy that was stopped early.
    """
    runs_by_store = [CompletedRuns(store, prefer_run_directories=True) for store in stores]
    for completed_runs in runs_by_store[1:]:
        if not completed_runs.run_ids:
            raise InputError(f"{completed_runs.store.root} holds no completed run. Is it a store?")
    columns = ["run_id", "kind", "stopped"]
    run_tables = [completed_runs.read_rows("runs", columns).sort_by("run_id") for completed_runs in runs_by_store]
    selections: list[tuple[CompletedRuns, pa.Table]] = []
    selected_ids: set[str] = set()
    for stopped, (completed_runs, runs) in product((False, True), zip(runs_by_store, run_tables, strict=True)):
        candidates = runs.filter(pc.equal(runs["stopped"], stopped))
        for used_copy, used_runs in selections:
            duplicates = used_runs.filter(pc.is_in(used_runs["run_id"], candidates["run_id"].combine_chunks()))
            duplicate_ids = duplicates.filter(pc.equal(duplicates["stopped"], stopped))["run_id"].to_pylist()
            _warn_about_conflicts(used_copy, completed_runs, duplicate_ids)
        new_runs = candidates.filter(pc.invert(pc.is_in(candidates["run_id"], pa.array(selected_ids, pa.string()))))
        selections.append((completed_runs, new_runs))
        selected_ids.update(new_runs["run_id"].to_pylist())
    return selections, selected_ids


def _warn_about_conflicts(used_copy: CompletedRuns, unused_copy: CompletedRuns, run_ids: list[str]) -> None:
    for run_id, tables in find_differing_tables(used_copy, unused_copy, run_ids).items():
        warnings.warn(
            f"Run {run_id} has different results ({', '.join(tables)}) in {used_copy.store.root} and "
            f"{unused_copy.store.root}. The copy in {used_copy.store.root} is collected.",
            ConflictingRunWarning,
            stacklevel=4,
        )


def list_unfinished_runs(
    store: Store, jobs: Iterable[Job], done_ids: set[str], include_collected: bool = True
) -> Iterator[dict[str, Any]]:
    """Return a row of `UNFINISHED_SCHEMA` for each run of `jobs` that is not in `done_ids`.

    With `include_collected`, also return those of the stores that were merged into `store`.
    """
    collected_paths = [get_collected_path(store, "unfinished")] if include_collected else []
    rows = {row["run_id"]: row for row in read_parquet_files(collected_paths, UNFINISHED_SCHEMA).to_pylist()}
    started_ids = store.list_started_ids()
    for run in (run for job in jobs for run in job.runs):
        if run.id not in done_ids:
            failure = read_failure(store.get_run_directory(run.id)) if run.id in started_ids else None
            cause = failure.cause if failure else rows.get(run.id, {}).get("cause")
            rows[run.id] = {"run_id": run.id, **build_run_row(run), "cause": cause}
    return (rows[run_id] for run_id in sorted(rows) if run_id not in done_ids)

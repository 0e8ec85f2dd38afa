"""Atomic writes, run directories, `load` and `collect`."""

import os
import shutil
import stat

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from porelab import InputError, collect, load
from porelab.core.errors import ClaimLostError
from porelab.core.files import open_atomically, write_atomically
from porelab.core.storage.store import Progress, RunDirectory
from porelab.launch.execute import mark_run_done
from porelab.launch.provenance import RunOrigin
from tests.helpers import run_job_in_process, write_job


def populate_store(directory, store, seeds):
    """Execute one custom run for each of `seeds`, which stores twice its seed, and return the runs."""
    (directory / "f.py").write_text("def f(seed): return {'double': 2 * seed}")
    return run_job_in_process(write_job(directory, {"kind": "custom", "function": "f.py:f"}, seeds=seeds), store).runs


def test_failed_atomic_write_keeps_the_old_file_and_leaves_no_temporary_file(tmp_path):
    write_atomically(tmp_path / "a", "old")
    with pytest.raises(OSError, match="full"), open_atomically(tmp_path / "a") as file:
        file.write(b"half of the n")
        raise OSError("full")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_atomic_write_follows_the_umask_so_that_a_group_can_share_a_store(tmp_path):
    previous_umask = os.umask(0o002)
    try:
        write_atomically(tmp_path / "a", "")
    finally:
        os.umask(previous_umask)
    assert stat.S_IMODE((tmp_path / "a").stat().st_mode) == 0o664


def test_fenced_run_directory_rejects_writes(tmp_path):
    run_directory = RunDirectory(tmp_path, fence_path=tmp_path / "claim-2")
    run_directory.write_file("a", "before takeover")
    (tmp_path / "claim-2").touch()
    with pytest.raises(ClaimLostError):
        run_directory.write_file("a", "after takeover")
    assert (tmp_path / "a").read_text() == "before takeover"


def test_load_joins_the_key_columns_and_excludes_unfinished_runs(tmp_path, store):
    runs = populate_store(tmp_path, store, [1, 2, 3])
    (store / "runs" / runs[1].id / "runs.parquet").unlink()
    scalars = load(store, "scalars").sort_values("seed")
    assert list(scalars.columns) == ["run_id", "kind", "method", "data", "seed", "name", "value", "unit"]
    assert scalars[["seed", "value"]].to_numpy().tolist() == [[1, 2], [3, 6]]
    assert load(store, "images").empty and "tp" in load(store, "images")


def test_load_fills_a_column_with_null_only_for_files_that_lack_it(tmp_path, store):
    first_run_id = min(run.id for run in populate_store(tmp_path, store, [1, 2]))
    path = store / "runs" / first_run_id / "scalars.parquet"
    pq.write_table(pq.read_table(path).drop_columns("value"), path)
    assert load(store, "scalars")["value"].isna().tolist() == [True, False]


def test_load_names_corrupt_files_and_files_of_a_newer_format(tmp_path, store):
    (run,) = populate_store(tmp_path, store, [1])
    path = store / "runs" / run.id / "scalars.parquet"
    pq.write_table(pa.table({"run_id": [run.id]}, metadata={"porelab.format": "2"}), path)
    with pytest.raises(InputError, match="scalars.parquet has format 2.*Upgrade"):
        load(store, "scalars")
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(InputError, match="scalars.parquet is damaged"):
        load(store, "scalars")


def test_collect_merges_stores_without_duplicates_into_plain_parquet(tmp_path, store):
    populate_store(tmp_path, tmp_path / "a", [1, 2])
    populate_store(tmp_path, tmp_path / "b", [2, 3])
    populate_store(tmp_path, store, [3, 4])
    for _ in range(2):
        assert collect([tmp_path / "a", tmp_path / "b"], store)["runs"] == 4
    assert sorted(pd.read_parquet(store / "tables" / "scalars.parquet")["value"]) == [2, 4, 6, 8]
    populate_store(tmp_path, store, [5])
    assert sorted(load(store, "scalars")["value"]) == [2, 4, 6, 8, 10]
    with pytest.raises(InputError, match="no completed run"):
        collect([tmp_path], store)


def test_collected_tables_open_in_polars_and_duckdb(tmp_path, store):
    import duckdb
    import polars

    populate_store(tmp_path, store, [1, 2])
    row_counts = collect(store=store)
    for table, row_count in row_counts.items():
        path = str(store / "tables" / f"{table}.parquet")
        assert len(polars.read_parquet(path)) == len(duckdb.read_parquet(path).fetchall()) == row_count


def test_load_prefers_a_run_that_was_executed_again_after_collect(tmp_path, store):
    (run,) = populate_store(tmp_path, store, [1])
    collect(store=store)
    shutil.rmtree(store / "runs" / run.id)
    assert list(load(store, "scalars")["value"]) == [2]
    populate_store(tmp_path, store, [1])
    RunDirectory(store / "runs" / run.id).write_scalars([("double", 7, None)])
    assert list(load(store, "scalars")["value"]) == [7]


@settings(derandomize=True, deadline=None, max_examples=15)
@given(st.lists(st.sets(st.integers(0, 5), min_size=1), min_size=1, max_size=3), st.booleans())
def test_collect_yields_each_run_once_for_any_overlap_and_merge_order(tmp_path_factory, seed_sets, is_incremental):
    directory = tmp_path_factory.mktemp("stores")
    stores = [directory / str(index) for index in range(len(seed_sets))]
    for store, seeds in zip(stores, seed_sets, strict=True):
        populate_store(directory, store, sorted(seeds))
    source_batches = [[store] for store in stores] if is_incremental else [stores]
    for sources in source_batches:
        collect(sources, stores[0])
    assert sorted(load(stores[0], "scalars")["value"]) == sorted(2 * seed for seed in set().union(*seed_sets))


def test_load_ignores_a_copied_run_directory_and_names_a_missing_collected_table(tmp_path, store):
    (run,) = populate_store(tmp_path, store, [1])
    shutil.copytree(store / "runs" / run.id, store / "runs" / f"{run.id}.bak")
    assert len(load(store)) == collect(store=store)["runs"] == 1
    (store / "tables" / "previews.parquet").unlink()
    assert load(store, "previews").empty
    (store / "tables" / "scalars.parquet").unlink()
    with pytest.raises(InputError, match="scalars.parquet is missing"):
        load(store, "scalars")


def test_collect_prefers_a_complete_trial_to_its_stopped_copy(tmp_path, store):
    (run,) = populate_store(tmp_path, store, [1])
    populate_store(tmp_path, tmp_path / "other", [1])
    mark_run_done(run, RunDirectory(store / "runs" / run.id), Progress(step=1, steps=2), RunOrigin(), stopped=True)
    collect([tmp_path / "other"], store)
    assert list(load(store, stopped=True)["stopped"]) == [False]

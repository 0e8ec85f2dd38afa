"""Benchmark of loading a large store against a pandas loop, and of the time and memory of `collect` and `report`."""

import argparse
import tempfile
from pathlib import Path

import pandas as pd
from processes import PORELAB_COMMAND, measure_process
from stores import create_random_store
from timing import measure_interleaved, print_speedups

from porelab import collect, load
from porelab.core.storage.table_loading import RUN_KEY_COLUMNS


def load_with_pandas(store: Path, table: str) -> pd.DataFrame:
    """Return `table` of `store`, read one file at a time and joined with the run keys."""

    def read_table(name: str, columns: list[str] | None = None) -> pd.DataFrame:
        return pd.concat([pd.read_parquet(path, columns=columns) for path in store.glob(f"runs/*/{name}.parquet")])

    return (
        read_table("runs")
        if table == "runs"
        else read_table("runs", RUN_KEY_COLUMNS).merge(read_table(table), on="run_id")
    )


def benchmark_store(directory: Path, run_count: int) -> None:
    """Print the cost of `collect`, `report` and `load` for a new store of `run_count` runs in `directory`."""
    store = create_random_store(directory, run_count).root
    collected_store = directory / "merged"
    # Each report has its own output directory, so that neither verifies and replaces the other's files.
    for name, arguments in (
        ("collect", ["collect", store, "--store", collected_store]),
        ("report", ["report", "--store", store, "--out", "report"]),
        ("report, collected", ["report", "--store", collected_store, "--out", "collected-report"]),
    ):
        seconds, peak_mb, _ = measure_process([*PORELAB_COMMAND, *arguments], directory)
        print(f"{name}, {run_count:,} runs: {seconds:.1f} s, {peak_mb:,.0f} MB", flush=True)
    assert collect(store=collected_store)["runs"] == run_count
    for table in ("runs", "images"):
        implementations = {
            "pandas loop": lambda table=table: load_with_pandas(store, table),
            "load": lambda table=table: load(store, table),
            "load, collected": lambda table=table: load(collected_store, table),
        }
        print_speedups(
            f"`{table}` of {run_count:,} runs",
            measure_interleaved(implementations, 1, should_warm_up=run_count <= 1000),
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, nargs="*", default=[1000, 10_000])
    for run_count in parser.parse_args().runs:
        with tempfile.TemporaryDirectory() as temporary_directory:
            benchmark_store(Path(temporary_directory), run_count)

"""Tables of search trials. Trials are ranked on validation data, and appear in no other table."""

from collections.abc import Iterator

import pandas as pd

from porelab.core.storage.run_state import read_failure
from porelab.core.storage.table_loading import load_table
from porelab.report.data.results import Results
from porelab.report.formatting.table import Table, format_number, make_unique_name

MAX_DISPLAYED_TRIALS = 20


def build_search_tables(results: Results) -> Iterator[Table]:
    """Yield a table for each search in `results` that has trials, with the best trial first."""
    store = results.store
    for job in results.search_jobs:
        if not job.search:
            continue
        trials = {trial.run.id: trial for trial in job.search.load_trials(store)}
        if not trials:
            continue
        settings, source = job.search.settings, job.search.sources["data"]
        history = load_table(store, "history", run_ids=trials, stopped=True)
        validation_rows = history[(history["split"] == "val") & (history["metric"] == settings.metric)]
        values_by_run = validation_rows.groupby("run_id")["value"]
        best_values = values_by_run.max() if settings.is_maximized else values_by_run.min()
        epoch_counts = values_by_run.size()
        stopped_flags = load_table(store, run_ids=trials, stopped=True).set_index("run_id")["stopped"]
        unfinished_states = {
            run_id: "failed" if read_failure(store.get_run_directory(run_id)) else "unfinished" for run_id in trials
        }
        states = unfinished_states | {
            run_id: "stopped" if is_stopped else "completed" for run_id, is_stopped in stopped_flags.items()
        }
        rows = [
            {
                "run_id": run_id,
                **trial.choices,
                "state": states[run_id],
                make_unique_name("epochs", trial.choices, "_completed"): epoch_counts.get(run_id, 0),
                "best": best_values.get(run_id, float("nan")),
            }
            for run_id, trial in trials.items()
        ]
        numbers = pd.DataFrame(rows).sort_values(
            "best", ascending=not settings.is_maximized, kind="stable", ignore_index=True
        )
        text = numbers.head(MAX_DISPLAYED_TRIALS).map(
            lambda cell: format_number(cell, ".4g") if isinstance(cell, float) else str(cell)
        )
        is_simulated = source.origin == "simulated"
        caption = (
            f"The best {len(text)} of {len(numbers)} trials, by their best validation {settings.metric} "
            "at the network's resolution. "
            f"No trial saw test data. Data: {source.name} ({'SIMULATED' if is_simulated else 'real'})."
        )
        numbers = numbers.assign(simulated=is_simulated)
        yield Table(f"search-{job.search.id[:6]}", f"Search {job.name}", caption, text, numbers, len(text.columns) - 2)

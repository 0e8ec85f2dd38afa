"""Comparison of each run's validation score with that of a trivial predictor, from the run's stored tables."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from porelab.core.kind_registry import KINDS
from porelab.core.specs.poretypes import BACKGROUND

MIN_SKILL = 0.05
"""The margin over the baseline. Without one, about half of all untrained models would pass by chance."""

RowReader = Callable[[str, Sequence[str], Sequence[str]], pa.Table]
"""Takes a table name, run ids and column names."""
SpecsById = Mapping[str, Mapping[str, Any]]


@dataclass(frozen=True)
class BaselineCheck:
    """A run's score, and that of the trivial predictor `baseline_name`."""

    metric: str
    score: float
    baseline_name: str
    baseline_score: float
    best_score: float = 100.0

    @property
    def is_trivial(self) -> bool:
        """Whether the run gains at most `MIN_SKILL` of the range from the baseline to the best possible score."""
        return not self.score - self.baseline_score > MIN_SKILL * (self.best_score - self.baseline_score)

    def format_warning(self) -> str:
        """Return the warning text for a run for which `is_trivial` holds."""
        return (
            f"no better than a trivial predictor: {self.metric} {self.score:.1f}, "
            f"against {self.baseline_score:.1f} for {self.baseline_name}"
        )


def check_baselines(run_rows: Iterable[Mapping[str, Any]], read_rows: RowReader) -> dict[str, BaselineCheck]:
    """Return a check by run id for `run_rows`, which are rows of the `runs` table. `read_rows` reads the results.

    No test data is used. A run is omitted if its kind has no baseline, or if its validation split has only one class.
    """
    specs_by_table: dict[str | None, dict[str, Any]] = defaultdict(dict)
    for row in run_rows:
        if row["kind"] in KINDS:
            specs_by_table[KINDS[row["kind"]].spec_class.result_table][row["run_id"]] = json.loads(row["spec"])
    checkers = {"images": _check_segmentation, "confusion": _check_pore_types, "episodes": _check_agents}
    return {
        run_id: check
        for table, check_runs in checkers.items()
        if table in specs_by_table
        for run_id, check in check_runs(specs_by_table[table], read_rows)
    }


def _check_segmentation(specs: SpecsById, read_rows: RowReader) -> Iterator[tuple[str, BaselineCheck]]:
    """No predictor that ignores the image has a higher expected F1 than the one that marks every pixel."""
    count_columns = ["tp", "fp", "fn", "tn"]
    for row in _sum_validation_rows(read_rows, "images", specs, [], count_columns):
        tp, fp, fn, tn = (row[f"{name}_sum"] for name in count_columns)
        positive_count, negative_count = tp + fn, fp + tn
        if positive_count and negative_count:
            f1 = 200 * tp / (2 * tp + fp + fn)
            baseline_f1 = 200 * positive_count / (2 * positive_count + negative_count)
            yield row["run_id"], BaselineCheck("validation F1", f1, "marking every pixel", baseline_f1)


def _check_pore_types(specs: SpecsById, read_rows: RowReader) -> Iterator[tuple[str, BaselineCheck]]:
    """A constant class has a macro recall of 1/k over k classes, even if it is assigned only to the true pores."""
    confusions: dict[str, dict[int, dict[int, int]]] = defaultdict(lambda: defaultdict(dict))
    keys = ["reference", "true_class", "predicted_class"]
    for row in _sum_validation_rows(read_rows, "confusion", specs, keys, ["pixels"]):
        if row["reference"] == specs[row["run_id"]]["labels"] and row["pixels_sum"]:
            confusions[row["run_id"]][row["true_class"]][row["predicted_class"]] = row["pixels_sum"]
    for run_id, confusion in confusions.items():
        pore_classes = confusion.keys() - {BACKGROUND}
        # With one pore class, only the background can distinguish a classifier from a constant.
        classes = sorted(pore_classes if len(pore_classes) > 1 else confusion)
        if len(classes) > 1:
            recalls = [100 * confusion[index].get(index, 0) / sum(confusion[index].values()) for index in classes]
            macro_recall = sum(recalls) / len(classes)
            yield run_id, BaselineCheck("validation macro recall", macro_recall, "a constant class", 100 / len(classes))


def _check_agents(specs: SpecsById, read_rows: RowReader) -> Iterator[tuple[str, BaselineCheck]]:
    episodes = read_rows("episodes", list(specs), ["run_id", "phase", "episode", "episode_return"])
    evaluations = episodes.filter(pc.equal(episodes["phase"], "greedy")).sort_by("episode")
    last_returns = dict(zip(evaluations["run_id"].to_pylist(), evaluations["episode_return"].to_pylist(), strict=True))
    scalar_rows = read_rows("scalars", list(specs), ["run_id", "name", "value"]).to_pylist()
    scalars = {(row["run_id"], row["name"]): row["value"] for row in scalar_rows}
    for run_id, last_return in last_returns.items():
        if (run_id, "random_return") in scalars:
            bounds = scalars[run_id, "random_return"], scalars[run_id, "best_return"]
            yield run_id, BaselineCheck("last greedy return", last_return, "a random policy", *bounds)


def _sum_validation_rows(
    read_rows: RowReader, table: str, run_ids: Iterable[str], keys: list[str], count_columns: list[str]
) -> list[dict[str, Any]]:
    rows = read_rows(table, list(run_ids), ["run_id", "split", *keys, *count_columns])
    groups = rows.filter(pc.equal(rows["split"], "val")).group_by(["run_id", *keys], use_threads=False)
    return list(groups.aggregate([(name, "sum") for name in count_columns]).to_pylist())

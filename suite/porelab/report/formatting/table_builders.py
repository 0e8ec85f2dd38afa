"""Builders for the common table layouts: metrics aggregated over seeds, and differences between configurations."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from porelab.report.data.published_results import find_published_result, format_citation
from porelab.report.data.results import Config
from porelab.report.data.scores import Scores
from porelab.report.data.settings import get_task_key
from porelab.report.data.statistics import (
    ALPHA,
    Estimate,
    SeedSample,
    apply_holm_correction,
    compute_interquartile_mean,
    estimate_mean,
    find_best_sample,
)
from porelab.report.data.training_scale import get_training_budget
from porelab.report.formatting.captions import build_row_labels, describe_provenance
from porelab.report.formatting.table import (
    UNDEFINED_TEXT,
    CellPosition,
    Table,
    format_interval,
    format_number,
    format_p_value,
)

TextRows = Sequence[dict[str, str]]
PERCENT_BOUNDS = (0, 100)
FRACTION_BOUNDS = (0, 1)
NONNEGATIVE_BOUNDS = (0, np.inf)
UNBOUNDED = (-np.inf, np.inf)
TRIVIAL_NOTE = 'A run counts as "trivial" if it is no better than a trivial predictor on validation data.'


class Column(NamedTuple):
    """How a table displays one metric."""

    heading: str
    number_format: str = ".2f"
    higher_is_better: bool | None = True
    """None if the values are not ranked."""
    bounds: tuple[float, float] = PERCENT_BOUNDS
    """The range to which confidence intervals are clipped."""
    uses_iqm: bool = False
    """Whether the interquartile mean replaces the mean."""


class RankedCell(NamedTuple):
    """A cell that may be bold."""

    position: CellPosition
    config: Config
    sample: SeedSample
    displayed_value: float
    higher_is_better: bool


@dataclass
class CellCollector:
    """Collects a table's metric cells, so that Holm's correction covers all of the table's comparisons."""

    intervals: dict[CellPosition, str] = field(default_factory=dict)
    cells_by_comparison: dict[Hashable, list[RankedCell]] = field(default_factory=lambda: defaultdict(list))
    is_resampled: list[bool] = field(default_factory=list)
    """For each interval, whether it includes the variance over test images."""
    has_trivial_runs: bool = False

    def add_cell(
        self, position: CellPosition, config: Config, sample: SeedSample, column: Column, metric: str
    ) -> tuple[str, dict[str, Any]]:
        """Register `sample` at `position`. Return the cell's text, and its numeric columns prefixed with `metric`."""
        estimate = Estimate(*compute_interquartile_mean(sample.values)) if column.uses_iqm else estimate_mean(sample)
        minimum, maximum = column.bounds
        low, high = (min(max(bound, minimum), maximum) for bound in (estimate.low, estimate.high))
        value_count = len(sample.values)
        average_name = "iqm" if column.uses_iqm else "mean"
        statistics = {average_name: estimate.mean, "sd": sample.std, "low": low, "high": high, "n": value_count}
        numbers = {f"{metric}_{name}": value for name, value in statistics.items()}
        self.has_trivial_runs |= bool(config.trivial_run_ids)
        if not config.run_ids:
            return "failed" if config.failed_count else "not run", numbers
        if not value_count:
            return UNDEFINED_TEXT, numbers
        if not np.isnan(low):
            self.intervals[position] = format_interval(low, high, column.number_format)
            self.is_resampled.append(sample.resampled_means is not None)
        if column.higher_is_better is not None:
            cell = RankedCell(position, config, sample, estimate.mean, column.higher_is_better)
            self.cells_by_comparison[metric, get_task_key(config)].append(cell)
        text = format(estimate.mean, column.number_format)
        if value_count > 1:
            text += f" ± {sample.std:{column.number_format}}"
        if value_count < len(config.run_ids):
            text += f" (n = {value_count})"
        return text, numbers

    def build_table(
        self, name: str, title: str, caption: str, text: TextRows, numbers: Sequence[Any], label_column_count: int
    ) -> Table:
        """Return the table with the rows `text` and `numbers`, the collected intervals, and significant bests bold."""
        positions, p_values = self._test_best_cells()
        adjusted_p_values = zip(positions, apply_holm_correction(p_values), strict=True)
        bold = frozenset(position for position, p_value in adjusted_p_values if p_value < ALPHA)
        legend = self._format_legend(has_comparisons=bool(np.isfinite(p_values).any()))
        if self.has_trivial_runs:
            caption += f" {TRIVIAL_NOTE}"
        frames = pd.DataFrame(text).fillna(""), pd.DataFrame(numbers)
        return Table(name, title, caption, *frames, label_column_count, self.intervals, bold, legend)

    def _test_best_cells(self) -> tuple[list[CellPosition], list[float]]:
        """Return the position of each comparison's best cell, and its p-value against cells with the same budget."""
        positions, p_values = [], []
        for cells in self.cells_by_comparison.values():
            higher_is_better = cells[0].higher_is_better
            best_cell = (max if higher_is_better else min)(cells, key=lambda cell: cell.displayed_value)
            budget = get_training_budget(best_cell.config)
            comparable_cells = [cell for cell in cells if get_training_budget(cell.config) == budget]
            best_index, p_value = find_best_sample([cell.sample for cell in comparable_cells], higher_is_better)
            if comparable_cells[best_index] is best_cell and not best_cell.config.trivial_run_ids:
                positions.append(best_cell.position)
                p_values.append(p_value)
        return positions, p_values

    def _format_legend(self, has_comparisons: bool) -> str:
        sentences = []
        if self.intervals:
            variance_sources = "seeds and test images" if any(self.is_resampled) else "seeds"
            if len(set(self.is_resampled)) > 1:
                variance_sources += ", where a measure is pooled"
            sentences.append(f"In brackets: 95% intervals over {variance_sources}.")
        if has_comparisons:
            sentences.append(
                "The best value on its data is bold only if it has the same training budget as other values and "
                "differs from each of those (p < 0.05, Holm)."
            )
        return " ".join(sentences)


def build_seed_table(
    name: str,
    title: str,
    caption: str,
    configs: Sequence[Config],
    scores: Scores,
    columns: Mapping[str, Column],
    labels: TextRows | None = None,
    quoted_metrics: Sequence[str] = (),
    get_extra_columns: Callable[[Config], tuple[dict[str, str], dict[str, Any]]] = lambda _: ({}, {}),
) -> Table:
    """Return a table with a row for each of `configs`, and each metric of `columns` aggregated over seeds.

    `quoted_metrics` also get a column of published values. `get_extra_columns` returns a row's further text and
    numeric columns.
    """
    labels = labels or build_row_labels(configs)
    has_seed_column = any(config.is_seeded or config.trivial_run_ids or not config.run_ids for config in configs)
    published_results = [find_published_result(name, config) for config in configs]
    published_metrics = {metric for result in published_results if result for metric in result.values}
    quoted_metrics = [metric for metric in quoted_metrics if metric in published_metrics]
    collector, text_rows, number_rows = CellCollector(), [], []
    for row_index, (config, label, published) in enumerate(zip(configs, labels, published_results, strict=True)):
        text_row = label | ({"Seeds": config.seed_summary} if has_seed_column else {})
        number_row = build_identity_columns(config, label)
        for metric, column in columns.items():
            position, sample = (row_index, column.heading), scores.get_sample(config, metric)
            text_row[column.heading], cell_numbers = collector.add_cell(position, config, sample, column, metric)
            number_row |= cell_numbers
        extra_text, extra_numbers = get_extra_columns(config)
        text_row |= extra_text
        number_row |= extra_numbers
        for metric in quoted_metrics:
            value = published.values.get(metric) if published else None
            heading = columns[metric].heading if metric in columns else metric.replace("_", " ").capitalize()
            text_row[f"{heading} (quoted)"] = "" if value is None else f"{value:g}"
            number_row[f"{metric}_quoted"] = value
        text_rows.append(text_row)
        number_rows.append(number_row)
    average_title = "Interquartile mean" if any(column.uses_iqm for column in columns.values()) else "Mean"
    sentences = [
        caption,
        f"{average_title} ± standard deviation over seeds." if has_seed_column else "",
        describe_provenance(configs),
        format_citation(published_results) if quoted_metrics else "",
    ]
    return collector.build_table(name, title, " ".join(filter(None, sentences)), text_rows, number_rows, len(labels[0]))


def build_difference_table(
    name: str,
    title: str,
    caption: str,
    rows: Sequence[tuple[Config, dict[str, str], Estimate]],
    key: str,
    column: Column,
) -> Table:
    """Return a table of `rows` (configuration, label, difference) with Holm-corrected p-values.

    `key` names the difference in `numbers`.
    """
    text_rows, number_rows = [], []
    p_values = apply_holm_correction([difference.p_value for _, _, difference in rows])
    for (config, label, difference), p_value in zip(rows, p_values, strict=True):
        cells = {
            column.heading: format_number(difference.mean, f"+{column.number_format}"),
            "95% interval": format_interval(difference.low, difference.high, column.number_format),
            "p (Holm)": format_p_value(p_value),
        }
        statistics = {key: difference.mean, "low": difference.low, "high": difference.high, "p_holm": p_value}
        text_rows.append(label | cells)
        number_rows.append(build_identity_columns(config, label) | statistics)
    caption = f"{caption} Runs of one seed are paired, and p is corrected for all rows."
    if any("trivial" in label["Seeds"] for _, label, _ in rows):
        caption += f" {TRIVIAL_NOTE}"
    return Table(name, title, caption, pd.DataFrame(text_rows), pd.DataFrame(number_rows), len(rows[0][1]))


def build_labels_by_id(configs: Sequence[Config], excluded_keys: Sequence[str] = ()) -> dict[str, dict[str, str]]:
    """Return the result of `build_row_labels` by configuration id. `configs` may contain duplicates."""
    unique_configs = list(dict.fromkeys(configs))
    labels = build_row_labels(unique_configs, excluded_keys)
    return {config.id: label for config, label in zip(unique_configs, labels, strict=True)}


def build_identity_columns(config: Config, label: Mapping[str, str]) -> dict[str, Any]:
    """Return the leading columns of a row of `Table.numbers`, from `config` and its row `label`."""
    return {
        "data": config.dataset_name,
        "simulated": config.is_simulated or config.training_config.is_simulated or config.study == "process",
        "method": config.method,
        **{key.lower().replace(" ", "_"): value for key, value in label.items() if key not in ("Data", "Method")},
        "config_id": config.id,
        "seeds": len(config.run_ids),
        "seeds_planned": config.planned_count,
        "seeds_trivial": len(config.trivial_run_ids),
    }

"""The values that the papers publish, which tables quote beside measured values."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from porelab.core.settings import read_toml
from porelab.report.data.results import Config

DEEPCRACK_TEST_IMAGE_COUNT = 237


@dataclass(frozen=True)
class PublishedResult:
    """One row of a paper's table."""

    values: dict[str, float]
    source: str
    dataset_description: str | None
    """The dataset that the paper used, and how it relates to the evaluated one."""


def find_published_result(table_name: str, config: Config) -> PublishedResult | None:
    """Return the published values for the method and dataset of `config` in the table `table_name`, if any."""
    row_name = ", ".join(filter(None, [config.method, config.settings.get("extra")]))
    return find_published_row(table_name, row_name, _get_dataset_key(config))


def find_published_row(table_name: str, row_name: str, dataset_key: str | None = None) -> PublishedResult | None:
    """Return the published row `row_name` for `table_name`, if any. `dataset_key` is a `set` of the TOML file."""
    document = _load_published_results()
    for entry in document["entries"]:
        if table_name in entry["tables"] and entry.get("set", dataset_key) == dataset_key and row_name in entry["rows"]:
            values = dict(zip(entry["measures"], entry["rows"][row_name], strict=False))
            source = f"{entry['source']} of {document['papers'][entry['paper']]}"
            return PublishedResult(values, source, document["sets"].get(entry.get("set")))
    return None


def format_citation(published_results: Iterable[PublishedResult | None]) -> str:
    """Return the caption sentence that names the source of `published_results`, at least one of which is not None."""
    cited_results = [result for result in published_results if result]
    descriptions = dict.fromkeys(result.dataset_description for result in cited_results if result.dataset_description)
    dataset_clause = f", on {'; '.join(descriptions)}" if descriptions else ""
    return f"Quoted, not measured: from {cited_results[0].source}, at its own scale{dataset_clause}."


def _get_dataset_key(config: Config) -> str:
    dataset_name = (config.dataset_name or "").lower()
    if "deepcrack" in dataset_name:
        # A subset of DeepCrack is comparable with neither the paper's DeepCrack results nor those on its plates.
        return "deepcrack" if config.test_image_count == DEEPCRACK_TEST_IMAGE_COUNT else "other"
    if "dagm" in dataset_name:
        return "dagm"
    return {"process": "process", "poretypes": "sections"}.get(config.study, "am")


@cache
def _load_published_results() -> dict[str, Any]:
    return read_toml(Path(__file__).with_suffix(".toml"))

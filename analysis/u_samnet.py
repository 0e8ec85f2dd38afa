"""Print the findings on the U-SAMNet paper and the tuned recipe's search: python analysis/u_samnet.py [STORE]"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

import porelab
from porelab.report import Table, markdown, tables


def build_search_table(store: Path) -> Table:
    """Return a table of the settings and validation F1 of each search trial in `store`."""
    runs = porelab.load(store).dropna(subset="search").set_index("run_id")
    counts = porelab.load(store, "images", run_ids=runs.index).groupby("run_id")[["tp", "fp", "fn"]].sum()
    setting_names = ["model", "epochs", "image_size", "learning_rate", "zoom", "tone", "dice_weight", "averaging"]
    trials = pd.DataFrame(list(map(json.loads, runs["spec"])), runs.index).reindex(columns=setting_names)
    trials["validation F1"] = counts.eval("200 * tp / (2 * tp + fp + fn)")
    trials = trials.sort_values(["model", "validation F1"], ascending=False)
    formatted_cells = trials.map(
        lambda cell: cell if isinstance(cell, str) else "off" if pd.isna(cell) else f"{cell:.3g}"
    )
    caption = "One seed each, on DeepCrack's validation scenes at full resolution. U-SAMNet has width 16."
    return Table("trials", "The search for the tuned recipe", caption, formatted_cells, trials, 1)


def generate_findings(store: Path) -> Iterator[str]:
    """Yield the study's tables and statements as Markdown, from the runs in `store`."""
    report_tables = tables(store)
    for name in ("recipes", "ablation", "baselines", "attention-baselines", "gan"):
        yield markdown(report_tables[name].select_columns("F1", "F1 (quoted)"))
    yield markdown(report_tables["cross-dataset"])
    yield markdown(build_search_table(store))


if __name__ == "__main__":
    print("\n".join(generate_findings(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).with_name("results"))))

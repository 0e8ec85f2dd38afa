"""Add the runs of some stores to the recorded results: python analysis/record.py STORE..."""

import sys
from pathlib import Path

import pyarrow.parquet as pq

import porelab
from porelab.core.storage.schemas import PARQUET_WRITE_OPTIONS

RECORDED_STORE = Path(__file__).with_name("results")
# These views are kept for one method only.
VIEWS_BY_METHOD = {
    "usamnet": ["clean", "noisy", "denoised", "uncertainty"],
    "forest": ["evened", "threshold", "contours", "lack_of_fusion", "keyhole", "process"],
}


def main(stores: list[str]) -> None:
    """Collect `stores` into `RECORDED_STORE`, and drop the previews that are real images or that no figure uses."""
    if not stores:
        sys.exit(__doc__)
    porelab.collect(stores, RECORDED_STORE)
    # Real images must not be redistributed. Of the other previews, keep those that the figures use.
    runs = (
        porelab.load(RECORDED_STORE)
        .query("data_origin != 'real' and seed == 0 and kind != 'evaluate'")
        .set_index("run_id")
    )
    runs = runs[(runs["kind"] != "poretype") | ~runs["spec"].str.contains("train_images")]
    path = RECORDED_STORE / "tables" / "previews.parquet"
    previews = pq.read_table(path)
    keys = previews.select(["run_id", "view"]).to_pandas()
    methods = keys["run_id"].map(runs["method"])
    should_keep = methods.notna()
    for method_name, views in VIEWS_BY_METHOD.items():
        should_keep &= ~keys["view"].isin(views) | (methods == method_name)
    pq.write_table(
        previews.filter(should_keep.to_numpy()), path, dictionary_pagesize_limit=2**24, **PARQUET_WRITE_OPTIONS
    )


if __name__ == "__main__":
    main(sys.argv[1:])

"""Tables and figures, built from a store's Parquet files. This package never loads a checkpoint."""

from porelab.core.lazy_exports import create_lazy_getattr

_EXPORTS = {
    "Table": "formatting.table:Table",
    "tables": "builder:build_report_tables",
    "headline_tables": "builder:build_headline_tables",
    "write_report": "writer:write_report",
    "write_table": "formatting.rendering:write_table",
    "markdown": "formatting.rendering:render_markdown",
    "pivot": "pivot_table:build_pivot_table",
    "run_scores": "pivot_table:load_run_scores",
}
__all__ = list(_EXPORTS)
__getattr__ = create_lazy_getattr(__name__, _EXPORTS)

"""Metrics, tables and figures of the process-optimization study."""

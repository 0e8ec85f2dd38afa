"""Metrics, tables and figures of the pore-type study."""

"""Metrics, tables and figures of the segmentation study."""

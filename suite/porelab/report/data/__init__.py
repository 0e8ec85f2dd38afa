"""Stored results grouped by configuration, the matching of configurations, and statistics."""

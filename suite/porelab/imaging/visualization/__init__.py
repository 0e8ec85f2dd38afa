"""Overlays and previews."""

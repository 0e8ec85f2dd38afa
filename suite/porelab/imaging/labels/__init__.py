"""Interpretation of decoded images as binary masks and class maps."""

"""Data set layouts, validation, splits and the array cache."""

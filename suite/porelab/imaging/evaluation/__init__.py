"""Per-image segmentation metrics."""

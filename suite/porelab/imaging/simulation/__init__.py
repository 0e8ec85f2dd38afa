"""Simulated images with exact ground truth."""

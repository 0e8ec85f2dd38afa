"""Specs, run ids, Parquet schemas and the store. Nothing here imports torch or Ray."""

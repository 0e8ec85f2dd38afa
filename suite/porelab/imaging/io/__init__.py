"""Decoding and encoding of image files. No other package opens one."""

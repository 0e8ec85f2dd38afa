"""Parsing of job files, and their expansion into runs."""

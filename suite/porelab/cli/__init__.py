"""The command line: argument parsing and output. Each command calls one public function.

The docstring of each `*_command` function is that command's `--help` text.
"""

"""The entry point of `python -m porelab`."""

from porelab.cli.main import main

main()

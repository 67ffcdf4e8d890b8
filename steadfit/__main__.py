"""The entry point of `python -m steadfit`."""

from steadfit.cli import main

main()

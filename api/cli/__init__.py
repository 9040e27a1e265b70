"""The command line."""

from bpfis.cli.entry import main

__all__ = ["main"]

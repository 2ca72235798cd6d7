"""The CPU back end."""

from ..reference import address, contiguous, copy, gather, join, run_table

__all__ = ["address", "contiguous", "copy", "gather", "join", "run_table"]

"""The one error type of our own; every other error is the built-in NumPy would raise."""


class MemoryBudgetError(ValueError):
    """The job cannot run inside its budget. The message names the smallest that works."""

    __module__ = "draster"

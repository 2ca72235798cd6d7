"""Our own error types. Only the budget's is public; users know the rest as built-in ones."""


class MemoryBudgetError(ValueError):
    """The job cannot run inside its budget. The message names the smallest that works."""

    __module__ = "draster"


class UnreachableError(OSError):
    """A request to a store or a web server has failed, in spite of its retries."""


class UnreadableArrayError(OSError, ValueError, TypeError):
    """An array has a type, codec or layout that cannot be read, or a lost part."""


class ChecksumError(ValueError):
    """A source is damaged somewhere, so nothing that was made from it can be trusted."""

"""Stated limits. Past one, draster refuses at once instead of working or allocating."""

MAX_RANK = 64  # NumPy's own
MAX_HEADER_BYTES = 100 * 2**20
MAX_NPY_HEADER_BYTES = 2**20  # parsed as Python, which takes a hundred times its size
MAX_GROUP_DEPTH = 32
MAX_PATTERN_LENGTH = 4096
MAX_ELEMENTS = 2**62  # leaves room to add two offsets in an int64
STAGING_BYTES = 2**22  # of the pinned buffer through which a task streams files to a GPU
MANY_ARRAYS = 1000  # in one job: fewer take no time to plan and to record one by one

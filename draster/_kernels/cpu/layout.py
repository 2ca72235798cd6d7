"""Define the int64 records that Python writes and compiled code reads."""

from typing import Any

LINE_BYTES = 64  # a cache line; a *run* is a contiguous range of bytes
LANE_BYTES = 16  # a 128-bit vector, which one shuffle instruction permutes on x86 and on ARM

# A program's header. Names that end in _AT are offsets into a thread's scratch.
MICROKERNEL = 0  # which microkernel rearranges a block
OUTPUT = 1  # DIRECT, BUFFERED or STREAMED
TILES = 2  # in one region
ORIGIN = 3  # two words, where the first tile starts: src, dst
RUN_BYTES = 5  # of each of a block's runs in the destination
PITCH_BYTES = 6  # between those runs at the start of scratch
TILE_RUN_BYTES = 7  # of each of a tile's runs in the destination, if they are streamed
STAGED_BYTES = 8  # of each piece of source that is copied to scratch, or 0 to read in place
STAGED_AT = 9  # two words, for two buffers that tiles use in turn
LINES_AT = 11
SLOTS_AT = 12
SLOTS = 13
MICROKERNEL_SHARE = 14  # source lines to prefetch before each block,
RUN_SHARE = 15  # and before each run that is written out
DST_SHARE = 16  # destination lines to prefetch before each block
# Then its tables, as two words each: the byte offset in the program, and the number of rows.
LOOPS = 17  # over tiles: count, extent, last start, src stride, dst stride, source number stride
BLOCKS = 19  # of a tile: src, dst, slot
RUNS = 21  # of a block: dst, slot
STAGED_PIECES = 23  # of a tile: src, source number, scratch
SRC_LINES = 25  # of a tile: src
LINE_SOURCES = 27  # the source number of each of those lines, if there are several sources
DST_LINES = 29  # of a tile: dst
OUTER = 31  # the microkernel's own two tables
INNER = 33
STEP_SHARE = 35  # source lines to prefetch at each step of a transpose of narrow items
# A program of strips has TILES, ORIGIN and LOOPS too. Its RUN_BYTES are a tile's, its PITCH_BYTES
# lie between two strips in scratch, and its SRC_LINES are a strip's: row number, src.
ITEMSIZE = 36
ROWS = 37  # of a tile: src
SQUARES = 39  # of a strip: src
COLUMNS = 41  # of those squares: dst
SKEW = 43  # 1 if the odd columns are written a strip late, else 0
STAGED_ITEMS = 44  # in each piece that is staged, if staging casts them
WHOLE_LINES = 45  # 1 if a square of a strip is transposed in registers of a line each
HEADER_WORDS = 46

DIRECT = 0  # the microkernel writes to the destination
BUFFERED = 1  # it writes to scratch, and runs are copied from there
STREAMED = 2  # likewise, in whole lines that bypass the cache

SLOT_BYTES = 72  # the last 64 bytes of a run, then the address where the run ended

MOVE_WIDTHS = (1, 2, 4, 8, 16, 32)
TRANSPOSE_ITEMSIZES = (1, 2, 4, 8)
LINE_ITEMSIZES = (4, 8)  # a square of these has few enough lines for the registers
NARROW_BYTES = 2  # transposing items up to this size takes as long as fetching them
SHUFFLE_LOADS = (1, 2, 3, 4, 6, 8, 12, 16)
ZIPS = ((1, 4), (1, 8), (2, 4))  # item size, channels: those too many for a quick shuffle
MICROKERNELS: tuple[tuple[str, Any], ...] = (
    *((kind, case) for kind in ("zip", "unzip") for case in ZIPS),
    *(("move", width) for width in MOVE_WIDTHS),
    *(("transpose", itemsize) for itemsize in TRANSPOSE_ITEMSIZES),
    *(("wide transpose", itemsize) for itemsize in TRANSPOSE_ITEMSIZES),
    *(("shuffle", loads) for loads in SHUFFLE_LOADS),
)

# A cast's record: the address of `cast_run`, a place in CASTS, the two item sizes, a table's
# address or the bit that NumPy sets in a signalling NaN, how far ahead to prefetch, and whether a
# value was too large for the new type.
CAST_RUN, CAST_LOOP, CAST_SRC_BYTES, CAST_DST_BYTES, CAST_DETAIL, CAST_AHEAD = range(6)
CAST_OVERFLOWED, CAST_WORDS = 6, 7
CHANNELS = (2, 3, 4)  # of images whose bytes are picked out by shuffles, before a cast
CAST_LANES = 16
ZIP_BYTES = 32  # of each source, in a step of `zip_runs`
FLOATS = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}
NUMBER_BYTES = {"uint8": 1, "int8": 1, "uint16": 2, "int16": 2, "int32": 4, "int64": 8, **FLOATS}
CASTS: tuple[tuple[str, Any, Any], ...] = (
    *(("vector", old, "float32") for old in NUMBER_BYTES if old not in ("float32", "int64")),
    *(("vector", old, "float64") for old in ("uint16", "int16", "float32")),
    *(
        ("vector", old, new)
        for old in ("uint8", "int8", "uint16", "int16", "float16", "bfloat16", "float32")
        for new in ("float16", "bfloat16")
        if old != new
    ),
    *(("vector", "float32", new) for new in NUMBER_BYTES if new not in (*FLOATS, "int64")),
    *(("clamp", "int64", new) for new in ("int8", "int16", "int32")),
    *(("table", *sizes) for sizes in ((1, 1), (1, 2), (1, 4), (1, 8), (2, 1), (4, 1))),
)

# A kernel call's record: the range of work, the scratch, then the kernel's own arguments.
FIRST, STOP, SCRATCH, SCRATCH_BYTES, ARGUMENTS = range(5)
CALL_WORDS = 12
MAILBOXES = 64  # where threads wait for the next call; any more share the last

C_INT = 0xFFFFFFFF  # a C int is the low half of a word: processors are little-endian

# Words of a NumPy array after its object header (`PyArrayObject_fields` in NumPy's C API).
ARRAY_DATA, ARRAY_NDIM, ARRAY_SHAPE, ARRAY_STRIDES, ARRAY_BASE, ARRAY_DTYPE = range(
    object.__basicsize__ // 8, object.__basicsize__ // 8 + 6
)
OBJECT_TYPE = object.__basicsize__ // 8 - 1
TUPLE_ITEMS = tuple.__basicsize__ // 8

# What `direct.copy_region` returns.
COPIED, NEEDS_PROGRAM, NEEDS_THREADS = range(3)
NO_LIMIT = 2**52  # moves; times the bytes of one, it still fits an int64
UNCACHED = NO_LIMIT + 1  # likewise, and the rows are to be prefetched
AHEAD_BYTES = 2048  # how far prefetching runs ahead of a loop along rows
CACHE_BYTES = 2**24  # a buffer that spans more is taken to be out of the cache

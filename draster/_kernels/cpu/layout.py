"""The int64 records that Python writes and compiled code reads."""

LINE_BYTES = 64  # a cache line
LANE_BYTES = 16  # what one shuffle instruction permutes, on x86 and on ARM

# A program's header. A table is two words: its byte offset in the program, then its row count.
LEAF = 0  # which leaf rearranges a block
OUTPUT = 1  # DIRECT, BUFFERED or STREAMED
TILES = 2  # in one region
RUN_BYTES = 3  # of each of a block's runs in the destination
PITCH_BYTES = 4  # between those runs in scratch
STAGED_BYTES = 5  # of each source run copied to scratch first, or 0 to read in place
STAGED_AT = 6  # offsets into a thread's scratch, which starts with the block
SLOTS_AT = 7
LINES_AT = 8
SLOTS = 9
LEAF_SHARE = 10  # source lines to prefetch before each block,
RUN_SHARE = 11  # and before each run that is written out
DST_SHARE = 12  # destination lines to prefetch before each block
LOOPS = 13  # over tiles: count, extent, last start, src stride, dst stride, source number stride
BLOCKS = 15  # of a tile: src, dst, slot
RUNS = 17  # of a block: dst, slot
STAGED_RUNS = 19  # of a tile: src, source number, scratch
SRC_LINES = 21  # of a tile: src
LINE_SOURCES = 23  # the source number of each of those lines, if there are several sources
DST_LINES = 25  # of a tile: dst
OUTER = 27  # the leaf's own two tables
INNER = 29
ORIGIN = 31  # where the first tile starts: src, dst
TILE_RUN_BYTES = 33  # of each of a tile's runs in the destination, if they are streamed
HEADER_WORDS = 34

DIRECT = 0  # the leaf writes to the destination
BUFFERED = 1  # it writes to scratch, and runs are copied from there
STREAMED = 2  # likewise, in whole lines that bypass the cache

SLOT_BYTES = 72  # a run's last line's worth of bytes, then the address where the run ended

MOVE_WIDTHS = (1, 2, 4, 8, 16, 32)
TRANSPOSE_ITEMSIZES = (1, 2, 4, 8)
SHUFFLE_LOADS = (1, 2, 3, 4, 6, 8, 12, 16)
LEAVES = (
    *(("move", width) for width in MOVE_WIDTHS),
    *(("transpose", itemsize) for itemsize in TRANSPOSE_ITEMSIZES),
    *(("wide transpose", itemsize) for itemsize in TRANSPOSE_ITEMSIZES),
    *(("shuffle", loads) for loads in SHUFFLE_LOADS),
)

# A job is JOB_WORDS words: four for `launch`, then the kernel's own arguments.
FIRST, STOP, SCRATCH, THREAD = range(4)
ARGUMENTS = 4
JOB_WORDS = 12

# Words of a NumPy array after its object header (`PyArrayObject_fields` in NumPy's C API).
ARRAY_DATA, ARRAY_NDIM, ARRAY_SHAPE, ARRAY_STRIDES, ARRAY_BASE, ARRAY_DTYPE = range(
    object.__basicsize__ // 8, object.__basicsize__ // 8 + 6
)
OBJECT_TYPE = object.__basicsize__ // 8 - 1
TUPLE_ITEMS = tuple.__basicsize__ // 8

NO_LIMIT = 2**56  # moves; times the bytes of one, it still fits an int64

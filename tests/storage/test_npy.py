import struct
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

from draster._formats.registry import open_contents
from draster._regions.box import Box
from tests.storage.boxes import assert_reads, make_writer, random_box, read, write
from tests.storage.seeded import SEEDS, pick, random_values
from tests.support import arange, assert_same

PADDED = np.dtype([("a", "u1"), ("b", ">f8", (2,))], align=True)
DTYPES = ["u1", "<i2", ">f4", "c16", "M8[ns]", "S5", ">U3", "i2,>f8", PADDED, [("温度", "i4")]]


def opened(path):
    return open_contents(path).arrays[""]


@pytest.mark.filterwarnings("ignore:Stored array in format")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("order", "CF")
def test_reads_and_writes_what_numpy_does(tmp_path, dtype, order):
    data = np.zeros((5, 6, 7), dtype, order)
    data[...] = arange(5, 6, 7)
    np.save(tmp_path / "a.npy", data)
    source = opened(tmp_path / "a.npy")
    assert np.array_equal(read(source).transpose(source.axes or (0, 1, 2)), data)
    if data.dtype != PADDED:
        assert_reads(source, data)
        assert_same(np.load(write(tmp_path / "b.npy", data)), data)


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (1,) * 32])
def test_scalars_and_empty_arrays(tmp_path, shape):
    data = arange(*shape) + 5
    path = write(tmp_path / "a.npy", np.asarray(data))
    assert_same(np.load(path), data)
    assert_reads(opened(path), np.asarray(data))


@pytest.mark.parametrize("shape", [(300, 5000), (40, 30, 1100), (9, 200_000), (100_000, 3)])
def test_boxes_of_long_and_short_runs(tmp_path, shape):
    data = arange(*shape)
    np.save(tmp_path / "a.npy", data)
    source = opened(tmp_path / "a.npy")
    assert_reads(source, data, boxes=30)
    column = Box((0,) * len(shape), (*shape[:-1], 1))
    assert_same(read(source, column), data[..., :1])
    assert_reads(source.reshaped((data.size // 10, 10)), data.reshape(-1, 10))


def test_a_column_is_read_within_the_stated_overhead(tmp_path):
    np.save(tmp_path / "a.npy", arange(40_000, 100))
    source, box = opened(tmp_path / "a.npy"), Box((0, 7), (40_000, 9))
    out = read(source, box)
    tracemalloc.start()
    source.read(box, out)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < source.overhead_bytes(out.nbytes) + 2**16 < 2**19


def test_many_runs_are_written_in_place(tmp_path):
    data = arange(200, 60)
    writer = make_writer(tmp_path / "a.npy", data)
    writer.create()
    for start in (40, 0, 20):
        box = Box((0, start), (200, start + 20))
        writer.sinks[""].write(box, data[box.slices].copy())
        writer.create()
        with pytest.raises(ValueError, match="pickled"):
            np.load(tmp_path / "a.npy")
    writer.seal()
    assert_same(np.load(tmp_path / "a.npy"), data)


@pytest.mark.parametrize("keep_bytes", [3, 9, 40, 128, 4000])
def test_a_truncated_file_is_refused_by_name(tmp_path, keep_bytes):
    np.save(path := tmp_path / "cut.npy", arange(1000))
    path.write_bytes(path.read_bytes()[:keep_bytes])
    with pytest.raises(ValueError, match=r"cut\.npy is truncated"):
        opened(path)


def test_a_file_that_shrinks_after_opening_is_an_error(tmp_path):
    np.save(path := tmp_path / "cut.npy", arange(100, 2000))
    source = opened(path)
    path.write_bytes(path.read_bytes()[:400_000])
    with pytest.raises(ValueError, match=r"cut\.npy is truncated"):
        read(source, Box((0, 0), (100, 10)))


def npy_bytes(header, stated_bytes=None):
    return b"\x93NUMPY\x02\x00" + struct.pack("<I", stated_bytes or len(header)) + header.encode()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (npy_bytes("{}", 2**32 - 1), "the limit is"),
        (npy_bytes("{}", 2**19), "truncated"),
        (npy_bytes("{'descr': 'u1'"), "corrupt"),
        (npy_bytes("[" * 5000), "corrupt"),
        *[
            (npy_bytes(f"{{'descr': 'u1', 'fortran_order': False, 'shape': {shape}}}"), message)
            for shape, message in [
                ((2**20, 2**20), "truncated"),
                ((2**40, 2**40), "the limit is"),
                ((-1,), "not a shape"),
                ((1,) * 65, "the limit is 64"),
            ]
        ],
    ],
    ids=range(8),
)
def test_a_lying_header_allocates_nothing(tmp_path, content, message):
    (tmp_path / "a.npy").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        opened(tmp_path / "a.npy")


def test_a_header_from_python_2(tmp_path):
    header = "{'descr': '<i4', 'fortran_order': False, 'shape': (2L, 3L), }"
    (tmp_path / "a.npy").write_bytes(npy_bytes(header) + arange(6).tobytes())
    assert_reads(opened(tmp_path / "a.npy"), arange(2, 3))


def test_objects_are_refused(tmp_path):
    np.save(tmp_path / "a.npy", np.array([{}, 1]))
    with pytest.raises(TypeError, match="Python objects"):
        opened(tmp_path / "a.npy")


@pytest.mark.parametrize(
    "dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, [("w", ml_dtypes.bfloat16)]]
)
def test_types_that_the_format_lacks_are_refused(tmp_path, dtype):
    with pytest.raises(TypeError, match=r"\.npy format has no .*float"):
        make_writer(tmp_path / "a.npy", np.zeros(3, dtype))


def random_dtype(rng, depth=0):
    if depth == 2 or rng.random() < 0.5:
        code = pick(
            rng, ["?", "u1", "i2", "f2", "f8", "g", "c8", "M8[ns]", "m8[D]", "S3", "U2", "V3"]
        )
        dtype = np.dtype(code).newbyteorder(pick(rng, "<>"))
        return np.dtype(dtype, metadata={"note": 1}) if rng.random() < 0.3 else dtype
    fields, end = {"names": [], "formats": [], "offsets": [], "titles": []}, 0
    for number in range(rng.integers(1, 4)):
        field = np.dtype((random_dtype(rng, depth + 1), pick(rng, [(), (), (2,), (1, 2)])))
        fields["names"].append(pick(rng, ["a", "é", "温", "'shape': 1L", "\udcfc"]) + str(number))
        fields["titles"].append(pick(rng, [None, None, f"title {number}"]))
        fields["formats"].append(field)
        fields["offsets"].append(end := end + pick(rng, [0, 0, 3]))
        end += field.itemsize
    return np.dtype({**fields, "itemsize": end + pick(rng, [0, 5])})


def assert_same_fields(actual, expected):
    """Equal but for padding, which NumPy does not copy."""
    assert actual.dtype == expected.dtype
    for name in expected.dtype.names or ():
        assert_same_fields(actual[name], expected[name])
    if expected.dtype.names is None:
        assert_same(actual, expected)


@pytest.mark.filterwarnings("ignore:Stored array in format")
@pytest.mark.parametrize("seed", SEEDS)
def test_random_arrays_agree_with_numpy(tmp_path, seed):
    rng = np.random.default_rng(seed)
    dtype, shape = random_dtype(rng), tuple(rng.integers(0, 6, rng.integers(4)).tolist())
    data = random_values(rng, shape, dtype)
    writer = make_writer(tmp_path / "ours.npy", data)
    writer.create()
    writer.sinks[""].write(Box.whole(shape), data)
    writer.seal()
    loaded = np.load(tmp_path / "ours.npy")
    assert_same_fields(loaded, data)

    np.save(tmp_path / "theirs.npy", loaded.copy(pick(rng, "CF")))
    expected = np.load(tmp_path / "theirs.npy")
    source = opened(tmp_path / "theirs.npy")
    assert source.reference() is not source
    for reader in (source, source.reference()):
        assert reader.dtype == dtype
        stored = expected.T if reader.axes else expected
        for box in [Box.whole(reader.shape), random_box(rng, reader.shape)] if data.size else []:
            assert_same_fields(read(reader, box), box.of(stored))


def test_fields_out_of_order_are_sorted_and_overlapping_ones_refused(tmp_path):
    fields = {"names": ["a", "b"], "formats": ["i2", "i2"]}
    data = arange(6, dtype="i2").view({**fields, "offsets": [2, 0]})
    with pytest.warns(UserWarning, match="as they lie in memory"):
        loaded = np.load(write(tmp_path / "a.npy", data))
    assert (loaded["a"].tolist(), loaded["b"].tolist()) == ([1, 3, 5], [0, 2, 4])
    with pytest.raises(TypeError, match="overlap"):
        make_writer(tmp_path / "b.npy", np.zeros(2, {**fields, "offsets": [0, 1]}))


@pytest.mark.parametrize("fields", [1000, 5000])
def test_a_long_header_says_how_numpy_opens_it(tmp_path, fields):
    data = arange(2, fields).view([(f"field{n}", "i4") for n in range(fields)])
    with pytest.warns(UserWarning, match="max_header_size") as caught:
        path = write(tmp_path / "a.npy", data)
    size = int(str(caught[0].message).rpartition("=")[2])
    assert_same(np.load(path, max_header_size=size), data)
    assert_reads(opened(path).reference(), data, boxes=0)


def test_options_of_other_formats_are_refused(tmp_path):
    with pytest.raises(ValueError, match="has no compressor"):
        make_writer(tmp_path / "a.npy", arange(3), compressor="zstd")

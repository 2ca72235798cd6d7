"""Sort what a checkpoint's pickle holds into tensors, attributes, and what cannot be read."""

from __future__ import annotations

import contextlib
import posixpath
from collections.abc import Iterator
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from draster._formats.torch.pickles import Persistent, Record, name_of
from draster._limits import MAX_GROUP_DEPTH
from draster._regions.box import Shape
from draster._storage.raw import checked_shape

_STORAGES = {
    "Bool": "bool",
    "Byte": "uint8",
    "Untyped": "uint8",
    "Char": "int8",
    "Short": "int16",
    "Int": "int32",
    "Long": "int64",
    "Half": "float16",
    "Float": "float32",
    "Double": "float64",
    "BFloat16": "bfloat16",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
    "QInt8": "int8",
    "QUInt8": "uint8",
    "QInt32": "int32",
    "QUInt4x2": "uint8",
    "QUInt2x4": "uint8",
}
_FLOAT8 = ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
DTYPES: dict[str, np.dtype[Any]] = {
    f"torch.{name}": np.dtype(getattr(ml_dtypes, name, name))
    for name in [*_STORAGES.values(), "uint16", "uint32", "uint64"]
    + [f"float8_{kind}" for kind in _FLOAT8]
}
_REBUILD = "torch._utils._rebuild_"
_MAPPINGS = ("collections.OrderedDict", "collections.defaultdict", "collections.Counter")
_NAMESPACES = ("argparse.Namespace", "types.SimpleNamespace")
_SEQUENCES = ("torch.Size", "builtins.set", "builtins.frozenset", "collections.deque")
_PATHS = ("PosixPath", "PurePosixPath", "WindowsPath", "PureWindowsPath")
_HARMLESS = (
    *_MAPPINGS,
    *_SEQUENCES,
    *[f"builtins.{name}" for name in ("byte", "complex", "getattr", "range", "slice")],
    *["_codecs.encode", "copy_reg.", "copyreg.", "datetime.", "functools.partial", "numpy."],
    *["re._compile", "torch.device", "torch.serialization._get_layout"],
)
_STEPS_FOR_A_BYTE = 8  # a pickle can refer to one list many times, and to itself


class Storage(NamedTuple):
    key: str
    dtype: np.dtype[Any]
    size: int

    @classmethod
    def of(cls, value: Any) -> Storage:
        kind, storage_class, key, _, size, *view = value.id
        name = name_of(storage_class).rpartition(".")[2].removesuffix("Storage")
        if kind != "storage" or any(view) or type(size) is not int or size < 0:
            raise ValueError("a storage is described wrongly")
        return cls(str(key), DTYPES[f"torch.{_STORAGES[name]}"], size)


class Tensor(NamedTuple):
    storage: Storage
    offset: int
    shape: Shape
    strides: Shape
    dtype: np.dtype[Any]


class UnreadableEntry(Exception):
    """An entry holds data that cannot be read."""


class _NoValue(Exception):
    """An entry holds no tensor, and cannot be an attribute."""


class Entries:
    """The entries of a pickle by name. Those of nested dicts and lists are joined with "/"."""

    def __init__(self, root: Any, label: str, pickle_bytes: int, path: str = "") -> None:
        self.tensors: dict[str, Tensor] = {}
        self.group_attrs: dict[str, dict[str, Any]] = {"": {}}
        self.unreadable: dict[str, str] = {}
        self.dropped: list[str] = []
        self._label, self._steps = label, _STEPS_FOR_A_BYTE * pickle_bytes
        self._names: set[str] = set()
        self._add(path, root, "", path, 0)

    def _step(self) -> None:
        self._steps -= 1
        if self._steps < 0:
            raise ValueError("its entries repeat without end")

    def _add(self, name: str, value: Any, group: str, key: str, depth: int) -> None:
        self._step()
        if name in self._names:
            raise ValueError(f"two of its entries would be named {name!r}")
        if depth > MAX_GROUP_DEPTH:
            raise ValueError(f"its entries are nested more than {MAX_GROUP_DEPTH} deep")
        self._names.add(name)
        try:
            if tensor := self._tensor(value):
                self.tensors[name] = tensor
                return
            members = _members(value)
            if members is not None and (not name or any(map(_is_data, self._inside(value)))):
                self.group_attrs.setdefault(name, {})
                for inner, item in members:
                    text = self._key(inner)
                    self._add(f"{name}/{text}" if name else text, item, name, text, depth + 1)
                return
            self._check_harmless(value)
            self.group_attrs[group][key] = self._plain(value, depth, name)
        except UnreadableEntry as error:
            self.unreadable[name] = str(error)
        except _NoValue:
            self.dropped.append(name)

    def _key(self, key: Any) -> str:
        with contextlib.suppress(_NoValue):
            return str(self._plain(key, 0)) or "''"
        raise UnreadableEntry("one of its keys is an object")

    def _inside(self, value: Any) -> Iterator[Any]:
        """Yield a value and all that it holds."""
        pending, seen = [value], set()
        while pending:
            self._step()
            yield (value := pending.pop())
            if id(value) in seen or isinstance(value, Persistent):
                continue
            seen.add(id(value))
            if isinstance(value, Record):
                pending += [value.args, value.state, value.items, value.appended]
            elif isinstance(value, dict):
                pending += [*value, *value.values()]
            elif isinstance(value, list | tuple | set | frozenset):
                pending += value

    def _check_harmless(self, value: Any) -> None:
        """Refuse to leave out what is or could make a tensor."""
        if any(map(_is_data, self._inside(value))):
            raise UnreadableEntry(
                f"it is a pickled {name_of(value) or 'storage'!r:.100}, and draster runs no code "
                "from a file; save plain tensors, such as a model's state_dict()"
            )
        if isinstance(value, Record) and value.called and not _is_known(value):
            raise UnreadableEntry(
                f"its pickle calls {value.name!r:.100}, and draster runs no code from a file"
            )

    def _tensor(self, value: Any) -> Tensor | None:
        if not isinstance(value, Record):
            return None
        name, args = value.name, value.args
        if name == "torch._tensor._rebuild_from_type_v2":
            # A subclass may keep in its state what gives its numbers their meaning.
            if name_of(args[1]) not in ("torch.Tensor", "torch.nn.parameter.Parameter"):
                raise UnreadableEntry(f"it is of the tensor subclass {name_of(args[1])!r:.100}")
            name, args = name_of(args[0]), args[2]
        if not name.startswith(_REBUILD):
            return None
        kind = name.removeprefix(_REBUILD)
        if kind in ("parameter", "parameter_with_state"):
            return self._tensor(args[0])
        if kind not in ("tensor", "tensor_v2", "tensor_v3"):
            raise UnreadableEntry(f"it is no dense tensor of values, but made by {name!r:.100}")
        storage = Storage.of(args[0])
        dtype = dtype_of(args[6]) if kind == "tensor_v3" else storage.dtype
        flags = args[7 if kind == "tensor_v3" else 6 :]
        if flags and flags[0] and any(flags[0].values()):
            raise UnreadableEntry("it is a lazy conjugate or negation: save it with .clone()")
        shape, strides = (checked_shape(numbers, self._label) for numbers in args[2:4])
        if type(args[1]) is not int or args[1] < 0 or len(shape) != len(strides):
            raise ValueError("a tensor is described wrongly")
        return Tensor(storage, args[1], shape, strides, dtype)

    def _plain(self, value: Any, depth: int, path: str = "") -> Any:
        """Return a value as an attribute holds it. Given its `path`, a dict may lose some items."""
        self._step()
        if value is None or isinstance(value, str | bytes | int | float):
            return value
        if depth > MAX_GROUP_DEPTH:
            raise _NoValue
        name = name_of(value)
        if isinstance(value, type) and name in DTYPES:
            return name
        if isinstance(value, Record):
            if name == "torch.device":
                return ":".join(str(self._plain(arg, depth + 1)) for arg in value.args)
            if name.startswith("pathlib.") and name.endswith(_PATHS):
                return posixpath.join(*value.args or ["."])
            if name == "_codecs.encode":  # how protocol 2 spells bytes
                return value.args[0].encode("latin1")
            if name.startswith("numpy.") and name.endswith("multiarray.scalar"):
                return self._scalar(*value.args)
            if name in _SEQUENCES:
                return self._plain([*(value.args or [()])[0], *value.appended], depth + 1)
        if isinstance(value, list | tuple | set | frozenset):
            return [self._plain(item, depth + 1) for item in value]
        if (members := _members(value)) is None:
            raise _NoValue
        plain = {}
        for key, item in members:
            text = str(self._plain(key, depth + 1))
            try:
                plain[text] = self._plain(item, depth + 1, inner := path and f"{path}/{text}")
            except _NoValue:
                if not path:
                    raise
                self.dropped.append(inner)
        return plain

    def _scalar(self, dtype: Record, data: Any) -> Any:
        code, order = dtype.args[0], dtype.state[1]
        if code[0] not in "biuf":
            raise _NoValue
        data = self._plain(data, 0)
        data = data.encode(errors="surrogateescape") if isinstance(data, str) else data
        return np.frombuffer(data, order + code[0] + str(int(code[1:]))).item()


def dtype_of(value: Any) -> np.dtype[Any]:
    if (name := name_of(value)) not in DTYPES:
        raise UnreadableEntry(f"its type is {name!r:.100}, which NumPy lacks")
    return DTYPES[name]


def _is_data(value: Any) -> bool:
    made = isinstance(value, Record) and value.name.startswith((_REBUILD, "torch._tensor."))
    return made or isinstance(value, Persistent)


def _is_known(record: Record) -> bool:
    """Tell whether a call is of a kind that checkpoints hold beside their tensors."""
    # An instance of a class, such as a member of an enum, is one too. A function may load data.
    return record.name.rpartition(".")[2][:1].isupper() or record.name.startswith(_HARMLESS)


def _members(value: Any) -> list[tuple[Any, Any]] | None:
    """Return the keys and values of a container, or None for anything else."""
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, list | tuple) and not isinstance(value, Persistent):
        return list(enumerate(value))
    if isinstance(value, Record) and value.name in _MAPPINGS:
        given = value.args[0] if value.args and not value.name.endswith("defaultdict") else ()
        return [*dict(given).items(), *value.items]
    if isinstance(value, Record) and value.name in _NAMESPACES:
        return _members(value.state or {})
    return None

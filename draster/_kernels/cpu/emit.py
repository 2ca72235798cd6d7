"""Write Numba intrinsics as ordinary Python: integers, loops and vectors that emit LLVM IR.

Numba has no vector types, and spends milliseconds on each line it compiles. So inner loops are
intrinsics, and a Python loop inside one is unrolled at compile time.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

I8, I32, I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
Vector = Any  # an LLVM value of type <n x i8>


def _operator(name: str) -> Callable[[Int, Int | int], Int]:
    def apply(self: Int, other: Int | int) -> Int:
        builder, operands = self.code.builder, (self.value, self.code.value(other))
        if name.isalpha():
            return Int(self.code, getattr(builder, name + "_" * (name in ("and", "or")))(*operands))
        return Int(self.code, builder.icmp_signed(name, *operands))

    return apply


class Int:
    """A run-time int64 or truth value. Indexing treats it as the address of int64 words."""

    def __init__(self, code: Code, value: Any) -> None:
        self.code, self.value = code, value

    __add__ = __radd__ = _operator("add")
    __sub__ = _operator("sub")
    __mul__ = __rmul__ = _operator("mul")
    __floordiv__ = _operator("udiv")  # of values that are not negative
    __and__ = _operator("and")
    __or__ = _operator("or")
    __lt__ = _operator("<")
    __le__ = _operator("<=")
    __gt__ = _operator(">")
    __ge__ = _operator(">=")
    equals = _operator("==")
    differs = _operator("!=")

    def __getitem__(self, word: Int | int) -> Int:
        return Int(self.code, self.code.builder.load(self.code.pointer(self + word * 8, I64)))

    def __setitem__(self, word: Int | int, value: Int | int) -> None:
        self.code.builder.store(self.code.value(value), self.code.pointer(self + word * 8, I64))

    def words(self, count: int) -> list[Int]:
        return [self[word] for word in range(count)]


class Variable:
    """An int64 that can change inside a loop or a branch."""

    def __init__(self, code: Code, initial: Int | int) -> None:
        self._code, self._cell = code, cgutils.alloca_once(code.builder, I64)
        self.set(initial)

    def get(self) -> Int:
        return Int(self._code, self._code.builder.load(self._cell))

    def set(self, value: Int | int) -> None:
        self._code.builder.store(self._code.value(value), self._cell)


class Code:
    """The function being emitted."""

    def __init__(self, builder: Any) -> None:
        self.builder = builder

    def value(self, number: Int | int) -> Any:
        return number.value if isinstance(number, Int) else I64(number)

    def pointer(self, address: Int, pointee: Any) -> Any:
        return self.builder.inttoptr(address.value, pointee.as_pointer())

    def stack(self, words: int) -> Int:
        cell = cgutils.alloca_once(self.builder, I64, size=words)
        return Int(self, self.builder.ptrtoint(cell, I64))

    def select(self, condition: Int, yes: Int | int, no: Int | int) -> Int:
        return Int(self, self.builder.select(condition.value, self.value(yes), self.value(no)))

    def min(self, a: Int, b: Int | int) -> Int:
        return self.select(a < b, a, b)

    def abs(self, a: Int) -> Int:
        return self.select(a < 0, a * -1, a)

    @contextmanager
    def loop(self, start: Int | int, stop: Int | int, step: Int | int = 1) -> Iterator[Int]:
        bounds = map(self.value, (start, stop, step))
        with cgutils.for_range_slice(self.builder, *bounds) as (index, _):
            yield Int(self, index)

    def outside(self, index: Int, size: Int) -> Int:
        """Tell whether `index` is negative, or `size` or more."""
        return Int(self, self.builder.icmp_unsigned(">=", index.value, size.value))

    def when(self, condition: Int, likely: bool | None = None) -> Any:
        return self.builder.if_then(condition.value, likely)

    def either(self, condition: Int) -> Any:
        return self.builder.if_else(condition.value)

    @contextmanager
    def escapable(self) -> Iterator[Callable[[], None]]:
        """Open a block of code, and yield a function that emits a jump to its end."""
        done = self.builder.append_basic_block()
        yield lambda: self.builder.branch(done)
        self.builder.branch(done)
        self.builder.position_at_end(done)

    def first_of(self, conditions: Iterable[Int]) -> Iterator[int]:
        """Emit an if-elif chain: the body of a `for` over this is emitted for each condition."""
        with self.escapable() as escape:
            for number, condition in enumerate(conditions):
                with self.when(condition):
                    yield number
                    escape()

    def call(self, name: str, result: Any, *arguments: Any) -> Any:
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, signature, name)
        return self.builder.call(function, arguments)

    def call_c(self, name: str, *arguments: Int | int) -> Int:
        """Call a C function whose arguments and result each fit an integer register."""
        return Int(self, self.call(name, I64, *map(self.value, arguments)))

    def call_address(self, function: Int, *arguments: Int) -> Int:
        pointer = self.pointer(function, ir.FunctionType(I64, [I64] * len(arguments)))
        return Int(self, self.builder.call(pointer, [argument.value for argument in arguments]))

    def atomic_add(self, address: Int, amount: int) -> Int:
        """Add atomically, and return the previous value."""
        pointer = self.pointer(address, I64)
        return Int(self, self.builder.atomic_rmw("add", pointer, I64(amount), "seq_cst"))

    def atomic_replace(self, address: Int, old: Int | int, new: Int | int) -> Int:
        """Write `new` atomically if the word is `old`, and return the previous value."""
        pointer, values = self.pointer(address, I64), map(self.value, (old, new))
        outcome = self.builder.cmpxchg(pointer, *values, "seq_cst", "seq_cst")
        return Int(self, self.builder.extract_value(outcome, 0))

    def atomic_load(self, address: Int) -> Int:
        return Int(self, self.builder.load_atomic(self.pointer(address, I64), "acquire", 8))

    def load(self, address: Int, nbytes: int) -> Vector:
        return self.builder.load(self.pointer(address, ir.VectorType(I8, nbytes)), align=1)

    def load_word(self, address: Int) -> Int:
        """Load an int64 that need not be aligned."""
        return Int(self, self.builder.bitcast(self.load(address, 8), I64))

    def store(self, address: Int, vector: Vector) -> None:
        self.builder.store(vector, self.pointer(address, vector.type), align=1)

    def stream(self, address: Int, line: Vector) -> None:
        """Store an aligned line without reading it into the cache first."""
        store = self.builder.store(line, self.pointer(address, line.type), align=line.type.count)
        store.set_metadata("nontemporal", self.builder.module.add_metadata([I32(1)]))

    def prefetch(self, address: Int, *, first_level: bool = False) -> None:
        read, locality, data = I32(0), I32(3 if first_level else 2), I32(1)
        pointer = self.pointer(address, I8)
        self.call("llvm.prefetch.p0", ir.VoidType(), pointer, read, locality, data)

    def shuffle(self, a: Vector, b: Vector, picks: Sequence[int]) -> Vector:
        """Return the elements at the positions `picks` of `a` and `b` concatenated."""
        mask = ir.Constant(ir.VectorType(I32, len(picks)), list(picks))
        return self.builder.shuffle_vector(a, b, mask)

    def view(self, vector: Vector, itemsize: int) -> Vector:
        """Reinterpret the vector as items of `itemsize` bytes."""
        count = vector.type.count * vector.type.element.width // (8 * itemsize)
        return self.builder.bitcast(vector, ir.VectorType(ir.IntType(8 * itemsize), count))

    def splat(self, item: Any, count: int) -> Vector:
        empty = ir.Constant(ir.VectorType(item.type, 1), None)
        single = self.builder.insert_element(empty, item, I32(0))
        return self.shuffle(single, single, [0] * count)


def inline(emit: Callable[..., Int | None]) -> Any:
    """Make `emit(code, *integers)` callable from Numba as a function of those integers."""

    def typer(typing_context: Any, *argument_types: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            code = Code(builder)
            result = emit(code, *(Int(code, v) for v in cgutils.unpack_tuple(builder, values[0])))
            return code.value(0 if result is None else result)

        return types.int64(types.StarArgTuple.from_types(argument_types)), generate

    return intrinsic(typer)


def _words(typing_context: Any, address: Any) -> Any:
    """Cast an address to an int64 pointer, which Numba code can index."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], I64.as_pointer())

    return types.CPointer(types.int64)(types.int64), generate


words: Any = intrinsic(_words)

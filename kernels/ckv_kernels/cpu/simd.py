"""Explicit float32 vectors for Numba.

The compiler will not vectorise table lookups or histograms by itself, so the kernels spell their
vectors out. LLVM maps a vector of any length onto the registers that the CPU has. Offsets count
elements from the start of a contiguous array, whatever its shape, and are never checked.

A vector's length is given as a constant, or as a tuple of that many zeros. A tuple's length is part of
its type, so a kernel that takes one is compiled, and cached on disk, for each length it meets.
"""

import hashlib
import math
import operator
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

_FLOAT, _INT = ir.FloatType(), ir.IntType(32)
# Never `nnan` or `ninf`: a NaN must reach the caller, not turn into a plausible score.
_OPTIONS = {
    "no_cfunc_wrapper": True,
    "nogil": True,
    "fastmath": {"contract", "reassoc"},
    "error_model": "numpy",
}

_SOURCES = [*sorted(Path(__file__).parent.glob("*.py")), Path(__file__).parent.parent / "layout.py"]
_EDITION = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCES)).hexdigest()[:8]


def cached(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Numba's disk cache goes by a function's name, and misses changes to what it calls in other files."""

    def compile_later(function: Callable[..., Any]) -> Any:
        function.__qualname__ += f"_{_EDITION}"
        return njit(**options, cache=True)(function)

    return compile_later


jit = cached(**_OPTIONS)
# For those that take microseconds. Getting the GIL back from a busy event loop would take far longer.
brief = cached(**_OPTIONS | {"nogil": False})
# For functions that only kernels call. Leaving out the entry from Python halves their compile time.
inner = njit(**_OPTIONS, no_cpython_wrapper=True)
# For those that allocate nothing either. Counting references to their arrays would take atomic
# instructions, in the middle of the hottest loops.
leaf = njit(**_OPTIONS, no_cpython_wrapper=True, _nrt=False)

WIDE_REGISTERS = bool(binding.get_host_cpu_features().get("avx512f"))


@inner
def aligned_floats(count: int) -> Any:
    """Scratch that starts on a cache line, so that no wide load or store straddles two."""
    raw = np.empty(count + 16, np.float32)
    first = -np.int64(raw.ctypes.data) % 64 // 4
    return raw[first : first + count]


class Vector(types.Type):
    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(f"Vector{lanes}")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(_FLOAT, vector.lanes))


def _count(lanes: Any) -> int | None:
    return lanes.count if isinstance(lanes, types.UniTuple) else getattr(lanes, "literal_value", None)


@intrinsic
def widen(_: Any, lanes: Any) -> Any:
    """A multiple of `lanes`, at most 64 times it, that fills four registers or more where one can.

    `exp` is a long chain of instructions, and takes that many at once to keep the CPU busy.
    """
    least = 64 if WIDE_REGISTERS else 32
    count = math.lcm(lanes.count, least)
    wide = types.UniTuple(types.intp, count if count <= 3 * least else lanes.count)
    return wide(lanes), lambda context, *_: context.get_constant_null(wide)


@intrinsic(prefer_literal=True)
def lanes_times(_: Any, lanes: Any, factor: Any) -> Any:
    if (count := _count(factor)) is None:
        return None
    longer = types.UniTuple(types.intp, lanes.count * count)
    return longer(lanes, factor), lambda context, *_: context.get_constant_null(longer)


def address(context: Any, builder: Any, signature: Any, args: Any, pointee: ir.Type) -> Any:
    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    offset = context.cast(builder, args[1], signature.args[1], types.intp)
    return builder.bitcast(builder.gep(data, [offset]), pointee.as_pointer())


def call(builder: Any, name: str, result: ir.Type, args: list[Any], **options: Any) -> Any:
    function = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, function, name), args, **options)


@intrinsic
def at(_: Any, array: Any, offset: Any) -> Any:
    """`array.flat[offset]`, without the test for a negative index."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(address(context, builder, signature, args, context.get_data_type(array.dtype)))

    return array.dtype(array, offset), emit


@intrinsic
def prefetch(_: Any, array: Any, offset: Any) -> Any:
    """Asks for a cache line ahead of its use. Any offset is safe."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        line = address(context, builder, signature, args, ir.IntType(8))
        call(builder, "llvm.prefetch.p0", ir.VoidType(), [line, _INT(0), _INT(2), _INT(1)])

    return types.void(array, offset), emit


@intrinsic(prefer_literal=True)
def load(_: Any, array: Any, offset: Any, lanes: Any) -> Any:
    """Reads float32 as it is. Numba has no float16, so int16 stands for it."""
    if (count := _count(lanes)) is None:
        return None
    element = {types.float32: _FLOAT, types.int16: ir.HalfType()}[array.dtype]

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        stored = ir.VectorType(element, count)
        value = builder.load(address(context, builder, signature, args, stored), align=1)
        return value if element == _FLOAT else builder.fpext(value, ir.VectorType(_FLOAT, stored.count))

    return Vector(count)(array, offset, lanes), emit


@intrinsic
def store(_: Any, array: Any, offset: Any, vector: Any) -> Any:
    element = {types.float32: _FLOAT, types.int16: ir.HalfType()}[array.dtype]

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        stored = ir.VectorType(element, vector.lanes)
        value = args[2] if element == _FLOAT else builder.fptrunc(args[2], stored)
        builder.store(value, address(context, builder, signature, args, stored), align=1)

    return types.void(array, offset, vector), emit


def _broadcast(context: Any, builder: Any, value: Any, kind: Any, lanes: int) -> Any:
    if isinstance(kind, Vector):
        return value
    empty = ir.Constant(ir.VectorType(_FLOAT, lanes), ir.Undefined)
    first = builder.insert_element(empty, context.cast(builder, value, kind, types.float32), _INT(0))
    return shuffle(builder, first, empty, [0] * lanes)


@intrinsic(prefer_literal=True)
def splat(_: Any, value: Any, lanes: Any) -> Any:
    if (count := _count(lanes)) is None:
        return None

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _broadcast(context, builder, args[0], value, count)

    return Vector(count)(value, lanes), emit


def shuffle(builder: Any, first: Any, second: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_INT, len(order)), order))


@intrinsic
def join(_: Any, first: Any, second: Any) -> Any:
    """Two vectors of one length, end to end."""
    order = list(range(2 * first.lanes))

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return shuffle(builder, args[0], args[1], order)

    return Vector(len(order))(first, second), emit


@intrinsic
def repeat(_: Any, vector: Any, times: Any) -> Any:
    """a, b as a, a, b, b."""
    order = [lane for lane in range(vector.lanes) for _ in range(times.count)]

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return shuffle(builder, args[0], args[0], order)

    return Vector(len(order))(vector, times), emit


@intrinsic
def transpose(_: Any, vector: Any, columns: Any) -> Any:
    """Reads a vector as the rows of a matrix, and gives its columns."""
    order = [lane for first in range(columns.count) for lane in range(first, vector.lanes, columns.count)]

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return shuffle(builder, args[0], args[0], order)

    return vector(vector, columns), emit


@intrinsic
def load_second_bytes(_: Any, array: Any, offset: Any) -> Any:
    """Of four pairs of bytes, the second of each, read as int8."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pairs = ir.VectorType(ir.IntType(16), 4)
        value = builder.load(address(context, builder, signature, args, pairs), align=1)
        return builder.sitofp(builder.ashr(value, ir.Constant(pairs, [8] * 4)), ir.VectorType(_FLOAT, 4))

    return Vector(4)(array, offset), emit


def _elementwise(build: Callable[[Any, Any, Any], Any]) -> Any:
    """A function of a vector and either another vector or a number."""

    @intrinsic
    def apply(_: Any, left: Any, right: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return build(builder, args[0], _broadcast(context, builder, args[1], right, left.lanes))

        return left(left, right), emit

    return apply


def _arithmetic(instruction: str, *operators: Any) -> None:
    apply = _elementwise(lambda builder, a, b: getattr(builder, instruction)(a, b, flags=["contract"]))

    def choose(left: Any, right: Any) -> Any:
        def run(left: Any, right: Any) -> Any:
            return apply(left, right)

        return run if isinstance(left, Vector) else None

    for name in operators:
        overload(name)(choose)


_arithmetic("fadd", operator.add, operator.iadd)
_arithmetic("fsub", operator.sub, operator.isub)
_arithmetic("fmul", operator.mul, operator.imul)
_arithmetic("fdiv", operator.truediv)

# Both keep a NaN in their first argument.
maximum = _elementwise(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", b, a), b, a))
minimum = _elementwise(lambda builder, a, b: builder.select(builder.fcmp_ordered("<", b, a), b, a))


@intrinsic
def lane(_: Any, vector: Any, index: Any) -> Any:
    return types.float32(vector, index), lambda _, builder, __, args: builder.extract_element(*args)


@intrinsic
def total(_: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        name = f"llvm.vector.reduce.fadd.v{vector.lanes}f32"
        return call(builder, name, _FLOAT, [_FLOAT(-0.0), args[0]], fastmath=["reassoc"])

    return types.float32(vector), emit


@intrinsic
def largest(_: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return call(builder, f"llvm.vector.reduce.fmax.v{vector.lanes}f32", _FLOAT, list(args))

    return types.float32(vector), emit


@intrinsic
def _power_of_two(_: Any, shifted: Any) -> Any:
    """2ⁿ, given n + `_ROUNDER`, whose low mantissa bits hold n plus the exponent's bias."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        integers = ir.VectorType(_INT, shifted.lanes)
        bits = builder.shl(builder.bitcast(args[0], integers), ir.Constant(integers, [23] * shifted.lanes))
        return builder.bitcast(bits, args[0].type)

    return shifted(shifted), emit


_ROUNDER = np.float32(1.5 * 2**23 + 127)  # Adding this rounds to a whole number.
_EXP_LIMIT = np.float32(40)  # Keeps products of the results clear of denormals, which are slow.


@njit(inline="always")
def exp(x: Any) -> Any:
    """eˣ to a relative error of about 4e-6, with x clamped to ±40."""
    x = minimum(maximum(x, -_EXP_LIMIT), _EXP_LIMIT)
    shifted = x * 1.4426950408889634 + _ROUNDER
    r = x - (shifted - _ROUNDER) * 0.6931471805599453
    series = ((((r * (1 / 120) + 1 / 24) * r + 1 / 6) * r + 0.5) * r + 1.0) * r + 1.0
    return series * _power_of_two(shifted)


@intrinsic
def _split(_: Any, x: Any) -> Any:
    """A positive x as n and m, where x = 2ⁿ m and m is between √½ and √2."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        integers = ir.VectorType(_INT, x.lanes)
        bits, places = builder.bitcast(args[0], integers), ir.Constant(integers, [23] * x.lanes)
        power = builder.ashr(builder.sub(bits, ir.Constant(integers, [0x3F3504F3] * x.lanes)), places)
        rest = builder.bitcast(builder.sub(bits, builder.shl(power, places)), args[0].type)
        return context.make_tuple(builder, signature.return_type, (builder.sitofp(power, args[0].type), rest))

    return types.UniTuple(x, 2)(x), emit


@njit(inline="always")
def log(x: Any) -> Any:
    """ln x for a positive, finite x, to about 1e-7."""
    power, rest = _split(x)
    s = (rest - 1.0) / (rest + 1.0)
    square = s * s
    return (((square * (2 / 7) + 2 / 5) * square + 2 / 3) * square + 2.0) * s + power * 0.6931471805599453

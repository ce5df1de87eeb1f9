"""Products of bytes, summed in 16 bits, and the comparisons that pick items out of a vector.

Four neighbouring bytes belong to one item, and give it two sums. The sums wrap, so only their final values
must fit. x86 has an instruction for this. Elsewhere the compiler gets the same arithmetic, spelled out.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, register_model

from ckv_kernels.cpu.simd import Vector, address, call, shuffle

_BYTE, _SHORT, _INT, _LONG = (ir.IntType(bits) for bits in (8, 16, 32, 64))
_X86 = (
    ("+avx512bw", 64, "llvm.x86.avx512.pmaddubs.w.512"),
    ("+avx2", 32, "llvm.x86.avx2.pmadd.ub.sw"),
)


class Sums(types.Type):
    def __init__(self, items: int) -> None:
        self.items = items
        super().__init__(f"Sums{items}")


@register_model(Sums)
class _SumsModel(models.PrimitiveModel):
    def __init__(self, manager: Any, sums: Sums) -> None:
        super().__init__(manager, sums, ir.VectorType(_SHORT, 2 * sums.items))


def _repeated(builder: Any, word: Any, times: int, element: ir.IntType) -> Any:
    empty = ir.Constant(ir.VectorType(_INT, times), ir.Undefined)
    words = shuffle(builder, builder.insert_element(empty, word, _INT(0)), empty, [0] * times)
    return builder.bitcast(words, ir.VectorType(element, times * 32 // element.width))


@intrinsic(prefer_literal=True)
def start_sums(_: Any, pair: Any, items: Any) -> Any:
    """Every item's sums start as the two halves of the int32 `pair`."""
    if not isinstance(items, types.IntegerLiteral):
        return None
    count = items.literal_value
    return Sums(count)(types.int32, items), lambda _, builder, __, args: _repeated(
        builder, args[0], count, _SHORT
    )


def _pair_products(context: Any, builder: Any, unsigned: Any, signed: Any) -> Any:
    size, features = unsigned.type.count, context.codegen().magic_tuple()[2].split(",")
    for feature, width, name in _X86:
        if feature in features and size % width == 0:
            parts = [
                call(
                    builder,
                    name,
                    ir.VectorType(_SHORT, width // 2),
                    [shuffle(builder, x, x, [*range(first, first + width)]) for x in (unsigned, signed)],
                )
                for first in range(0, size, width)
            ]
            while len(parts) > 1:
                order = [*range(2 * parts[0].type.count)]
                parts = [shuffle(builder, a, b, order) for a, b in zip(parts[::2], parts[1::2], strict=True)]
            return parts[0]
    shorts = ir.VectorType(_SHORT, size // 2)
    even, odd = (
        builder.mul(*(builder.sext(shuffle(builder, x, x, order), shorts) for x in (unsigned, signed)))
        for order in ([*range(0, size, 2)], [*range(1, size, 2)])
    )
    return builder.add(even, odd)


@intrinsic
def add_products(_: Any, sums: Any, levels: Any, offset: Any, quad: Any) -> Any:
    """Each item's four `levels`, from 0 to 127, times the four signed bytes of the int32 `quad`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        stored = ir.VectorType(_BYTE, 4 * sums.items)
        place = address(context, builder, types.void(levels, offset), args[1:], stored)
        signed = _repeated(builder, args[3], sums.items, _BYTE)
        return builder.add(args[0], _pair_products(context, builder, builder.load(place, align=1), signed))

    return sums(sums, levels, offset, types.int32), emit


@intrinsic
def as_floats(_: Any, sums: Any) -> Any:
    """Each item's two sums, added."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        words = builder.bitcast(args[0], ir.VectorType(_INT, sums.items))
        half = ir.Constant(words.type, [16] * sums.items)
        total = builder.add(builder.ashr(builder.shl(words, half), half), builder.ashr(words, half))
        return builder.sitofp(total, ir.VectorType(ir.FloatType(), sums.items))

    return Vector(sums.items)(sums), emit


@intrinsic
def at_least(_: Any, left: Any, right: Any) -> Any:
    """A bit for each lane, of up to 64."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits = builder.bitcast(builder.fcmp_ordered(">=", *args), ir.IntType(left.lanes))
        return builder.zext(bits, _LONG) if left.lanes < 64 else bits

    return types.int64(left, right), emit


@intrinsic
def lowest_bit(_: Any, bits: Any) -> Any:
    return types.int64(types.int64), lambda _, builder, __, args: builder.cttz(args[0], ir.IntType(1)(0))


@intrinsic
def bit_count(_: Any, bits: Any) -> Any:
    return types.int64(types.int64), lambda _, builder, __, args: builder.ctpop(args[0])

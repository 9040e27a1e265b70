"""Sixteen floats as one value, for the compiled loops.

Numba vectorises only long loops, and an embedding is short. LLVM maps these onto whatever vector
registers the processor has. A place is an index into the flattened, contiguous array.
"""

from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import models, register_model

LANES = 16
AHEAD = 8  # entries between a prefetch and its use
_INDEX, _FAST = ir.IntType(32), ("contract",)
intrinsic: Any = extending.intrinsic  # callers leave out the first argument, which its types keep


def padded(width: int) -> int:
    return -(-width // LANES) * LANES


class _Lanes(types.Type):
    def __init__(self, dtype: Any) -> None:
        super().__init__(f"lanes of {dtype}")
        self.dtype = dtype


@register_model(_Lanes)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, ir.VectorType(manager[kind.dtype].get_value_type(), LANES))


def _address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    kind = ir.VectorType(context.get_value_type(signature.args[0].dtype), LANES)
    return builder.bitcast(builder.gep(array.data, [arguments[1]]), kind.as_pointer())


def _shuffled(builder: Any, vector: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.Constant(ir.VectorType(_INDEX, LANES), order))


@intrinsic
def zeros(_: Any) -> Any:
    return _Lanes(types.float32)(), lambda *_: ir.VectorType(ir.FloatType(), LANES)(None)


@intrinsic
def load(_: Any, array: Any, place: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_address(context, builder, signature, arguments), align=4)

    return _Lanes(array.dtype)(array, types.intp), build


@intrinsic
def store(_: Any, array: Any, place: Any, lanes: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _address(context, builder, signature, arguments), align=4)

    return types.void(array, types.intp, lanes), build


@intrinsic
def plus(_: Any, start: Any, factor: Any, lanes: Any) -> Any:
    """start + factor × lanes, where the factor is a number or lanes."""
    number = not isinstance(factor, _Lanes)

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        start, factor, lanes = arguments
        if number:
            first = builder.insert_element(lanes.type(None), factor, _INDEX(0))
            factor = _shuffled(builder, first, [0] * LANES)
        return builder.fadd(start, builder.fmul(factor, lanes, flags=_FAST), flags=_FAST)

    return start(start, lanes.dtype if number else factor, lanes), build


@intrinsic
def total(_: Any, lanes: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        (sums,) = arguments
        for half in (8, 4, 2, 1):
            sums = builder.fadd(sums, _shuffled(builder, sums, [n ^ half for n in range(LANES)]))
        return builder.extract_element(sums, _INDEX(0))

    return types.float32(lanes), build


@intrinsic
def prefetch(_: Any, array: Any, place: Any) -> Any:
    """Start to bring a place into the cache. It may lie outside the array."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = builder.bitcast(
            _address(context, builder, signature, arguments), cgutils.voidptr_t
        )
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INDEX, _INDEX, _INDEX])
        call = builder.module.declare_intrinsic("llvm.prefetch", [cgutils.voidptr_t], kind)
        builder.call(call, [address, _INDEX(0), _INDEX(3), _INDEX(1)])  # to read and keep, as data

    return types.void(array, types.intp), build

"""Processor instructions that numba does not expose: eight floats at once, bit casts and prefetching.

LLVM maps `Lanes` onto whatever vector registers the processor has.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from f3.planner.opcodes import TILE_LANES

_DOUBLE, _INT32, _INT64 = ir.DoubleType(), ir.IntType(32), ir.IntType(64)
_VECTOR = ir.VectorType(_DOUBLE, TILE_LANES)
Lanes = Any  # As kernels' annotations spell it.


class _LanesType(types.Type):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__("f3_lanes")


_LANES = _LanesType()
register_model(_LanesType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _VECTOR))


def _instruction(signature: Any, emit: Any) -> Any:
    """An intrinsic of one to three arguments. `emit` takes an IR builder and their values."""

    def typed(*arguments: Any) -> Any:
        return signature(*arguments), lambda context, builder, sig, values: emit(builder, *values)

    arity = emit.__code__.co_argcount - 1
    definitions = (lambda _, a: typed(a), lambda _, a, b: typed(a, b), lambda _, a, b, c: typed(a, b, c))
    return intrinsic(definitions[arity - 1])


def _fixed(returns: Any, *takes: Any) -> Any:
    return lambda *_: returns(*takes)


def _call(builder: Any, name: str, returns: Any, *values: Any) -> Any:
    kind = ir.FunctionType(returns, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)


def _splat(builder: Any, value: Any) -> Any:
    first = builder.insert_element(ir.Constant(_VECTOR, ir.Undefined), value, _INT32(0))
    return builder.shuffle_vector(first, first, ir.Constant(ir.VectorType(_INT32, TILE_LANES), None))


def _choose(builder: Any, bits: Any, where_set: Any, elsewhere: Any) -> Any:
    flags = builder.bitcast(builder.trunc(bits, ir.IntType(TILE_LANES)), ir.VectorType(ir.IntType(1), TILE_LANES))
    return builder.select(flags, where_set, elsewhere)


def _fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return _call(builder, "llvm.fma.f64" if a.type == _DOUBLE else f"llvm.fma.v{TILE_LANES}f64", a.type, a, b, c)


as_float = _instruction(_fixed(types.float64, types.int64), lambda builder, bits: builder.bitcast(bits, _DOUBLE))
as_bits = _instruction(_fixed(types.int64, types.float64), lambda builder, value: builder.bitcast(value, _INT64))
from_float32 = _instruction(
    _fixed(types.float64, types.int64),
    lambda builder, bits: builder.fpext(builder.bitcast(builder.trunc(bits, _INT32), ir.FloatType()), _DOUBLE),
)
leading_zeros = _instruction(
    _fixed(types.int64, types.int64), lambda builder, bits: builder.ctlz(bits, ir.IntType(1)(0))
)
splat = _instruction(_fixed(_LANES, types.float64), _splat)
choose = _instruction(_fixed(_LANES, types.int64, _LANES, _LANES), _choose)
greater = _instruction(
    _fixed(_LANES, _LANES, _LANES), lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b)
)
fma = _instruction(lambda a, b, c: a(a, a, a), _fma)  # a * b + c, rounded once.


def _overload_operator(symbol: Any, name: str) -> None:
    apply = _instruction(_fixed(_LANES, _LANES, _LANES), lambda builder, a, b: getattr(builder, name)(a, b))
    options = {"forceinline": True, "_nrt": False}
    overload(symbol, jit_options=options)(lambda a, b: (lambda a, b: apply(a, b)) if a == b == _LANES else None)


_overload_operator(operator.add, "fadd")
_overload_operator(operator.sub, "fsub")
_overload_operator(operator.mul, "fmul")


def address_of(context: Any, builder: Any, kind: Any, array: Any, index: Any, checked_span: int) -> Any:
    """The address of an element, by its flat index in a contiguous array."""
    parts = context.make_array(kind)(context, builder, array)
    if checked_span and context.enable_boundscheck:
        for edge in (index, builder.add(index, _INT64(checked_span - 1))):
            cgutils.do_boundscheck(context, builder, edge, parts.nitems)
    return builder.gep(parts.data, [index])


@intrinsic  # type: ignore[untyped-decorator]
def load(_: Any, array: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = address_of(context, builder, array, values[0], values[1], TILE_LANES)
        return builder.load(builder.bitcast(address, _VECTOR.as_pointer()), align=8)

    return _LANES(array, types.int64), emit


@intrinsic  # type: ignore[untyped-decorator]
def cell(_: Any, array: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(address_of(context, builder, array, values[0], values[1], 1))

    return array.dtype(array, types.int64), emit


@intrinsic  # type: ignore[untyped-decorator]
def store(_: Any, array: Any, index: Any, lanes: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = address_of(context, builder, array, values[0], values[1], TILE_LANES)
        builder.store(values[2], builder.bitcast(address, _VECTOR.as_pointer()), align=8)
        return context.get_dummy_value()

    return types.void(array, types.int64, _LANES), emit


@intrinsic  # type: ignore[untyped-decorator]
def transpose(_: Any, source: Any, start: Any, stride: Any, target: Any, to: Any, target_stride: Any) -> Any:
    """Copies a square of `TILE_LANES` float32s a side, turning its rows into columns."""
    row_type = ir.VectorType(ir.FloatType(), TILE_LANES)
    zipped = [index // 2 + index % 2 * TILE_LANES for index in range(2 * TILE_LANES)]
    halves = [ir.Constant(ir.VectorType(_INT32, TILE_LANES), zipped[at : at + TILE_LANES]) for at in (0, TILE_LANES)]

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def rows_of(kind: Any, array: Any, first: Any, step: Any) -> list[Any]:
            starts = (builder.add(first, builder.mul(step, _INT64(row))) for row in range(TILE_LANES))
            addresses = (address_of(context, builder, kind, array, at, TILE_LANES) for at in starts)
            return [builder.bitcast(address, row_type.as_pointer()) for address in addresses]

        rows = [builder.load(address, align=4) for address in rows_of(source, *values[:3])]
        for _ in range(TILE_LANES.bit_length() - 1):  # Perfect shuffles, of which three make a transpose.
            pairs = zip(rows[: TILE_LANES // 2], rows[TILE_LANES // 2 :], strict=True)
            rows = [builder.shuffle_vector(a, b, half) for a, b in pairs for half in halves]
        for row, address in zip(rows, rows_of(target, *values[3:]), strict=True):
            builder.store(row, address, align=4)
        return context.get_dummy_value()

    return types.void(source, types.int64, types.int64, target, types.int64, types.int64), emit


@intrinsic  # type: ignore[untyped-decorator]
def word_at(_: Any, raw_bytes: Any, index: Any, size: Any) -> Any:
    """The little-endian unsigned integer of `size` bytes, a constant, that starts at a byte."""
    if not isinstance(size, types.IntegerLiteral):
        return None

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = address_of(context, builder, raw_bytes, values[0], values[1], size.literal_value)
        word = builder.load(builder.bitcast(address, ir.IntType(8 * size.literal_value).as_pointer()), align=1)
        return builder.zext(word, _INT64)

    return types.uint64(raw_bytes, types.int64, size), emit


@intrinsic  # type: ignore[untyped-decorator]
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Starts fetching an element into the cache. Any index is safe, since nothing is read."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = builder.bitcast(address_of(context, builder, array, values[0], values[1], 0), cgutils.voidptr_t)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), address, _INT32(0), _INT32(3), _INT32(1))
        return context.get_dummy_value()

    return types.void(array, types.int64), emit

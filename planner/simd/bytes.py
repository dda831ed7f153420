"""Processor instructions for text: sixteen bytes at once. The caller leaves that much room after its last byte."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from f3.planner.simd.intrinsics import address_of

BLOCK = 16
_BLOCK, _INT64 = ir.VectorType(ir.IntType(8), BLOCK), ir.IntType(64)


def _place(context: Any, builder: Any, kind: Any, raw_bytes: Any, index: Any, held: Any) -> Any:
    size = held.get_abi_size(context.target_data)
    return builder.bitcast(address_of(context, builder, kind, raw_bytes, index, size), held.as_pointer())


def _first_set(builder: Any, flags: Any) -> Any:
    return builder.zext(builder.cttz(builder.bitcast(flags, ir.IntType(BLOCK)), ir.IntType(1)(0)), _INT64)


@intrinsic  # type: ignore[untyped-decorator]
def byte_at(_: Any, raw_bytes: Any, index: Any) -> Any:
    """Reads one byte, without numba's test for an index that counts from the end."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.zext(builder.load(address_of(context, builder, raw_bytes, values[0], values[1], 1)), _INT64)

    return types.int64(raw_bytes, types.int64), emit


@intrinsic  # type: ignore[untyped-decorator]
def plain_run(_: Any, raw_bytes: Any, index: Any) -> Any:
    """How many bytes of a block come before a quote, a backslash, a control character or one beyond ASCII."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        block = builder.load(_place(context, builder, raw_bytes, values[0], values[1], _BLOCK), align=1)
        quotes, backslashes, others = (
            builder.icmp_signed(test, block, _BLOCK([ord(character)] * BLOCK))
            for test, character in (("==", '"'), ("==", "\\"), ("<", " "))
        )
        return _first_set(builder, builder.or_(builder.or_(quotes, backslashes), others))

    return types.int64(raw_bytes, types.int64), emit


@intrinsic  # type: ignore[untyped-decorator]
def equal_run(_: Any, raw_bytes: Any, one: Any, other: Any) -> Any:
    """How many bytes of two blocks come before their first difference."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        blocks = [
            builder.load(_place(context, builder, raw_bytes, values[0], at, _BLOCK), align=1) for at in values[1:]
        ]
        return _first_set(builder, builder.icmp_signed("!=", *blocks))

    return types.int64(raw_bytes, types.int64, types.int64), emit


@intrinsic  # type: ignore[untyped-decorator]
def copy_block(_: Any, source: Any, start: Any, target: Any, to: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        block = builder.load(_place(context, builder, source, values[0], values[1], _BLOCK), align=1)
        builder.store(block, _place(context, builder, target, values[2], values[3], _BLOCK), align=1)
        return context.get_dummy_value()

    return types.void(source, types.int64, target, types.int64), emit


@intrinsic  # type: ignore[untyped-decorator]
def put_word(_: Any, raw_bytes: Any, index: Any, word: Any) -> Any:
    """Writes eight bytes, the lowest first."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        builder.store(values[2], _place(context, builder, raw_bytes, values[0], values[1], _INT64), align=1)
        return context.get_dummy_value()

    return types.void(raw_bytes, types.int64, types.int64), emit

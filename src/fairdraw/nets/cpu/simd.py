"""A vector of float32 lanes for Numba kernels.

Numba's own vectoriser gives up on loops that touch many arrays, and never keeps a tile of
accumulators in registers. With this type a kernel says so itself, and LLVM maps it to whatever
registers the CPU has. Offsets count float32 elements of a contiguous array and are not checked.
"""

import operator
from collections.abc import Callable
from typing import Any

import llvmlite.binding
import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils, config
from numba.extending import intrinsic, models, overload, register_model
from numpy.typing import NDArray

Floats = NDArray[np.float32]

# Helpers skip reference counting, which threads would contend for.
helper = njit(forceinline=True, _nrt=False)
kernel = njit(parallel=True, cache=True, error_model="numpy")

_FEATURES = config.CPU_FEATURES or llvmlite.binding.get_host_cpu_features().flatten()
# Eight accumulators and their operands must fit the register file.
LANES = 32 if "+avx512f" in _FEATURES else 8
LINE = 16  # floats in a cache line

_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_INT32 = ir.IntType(32)
_INTS = ir.VectorType(_INT32, LANES)


class _VectorType(types.Type):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__(name=f"float32x{LANES}")


_vector = _VectorType()


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _FLOATS)


def _address(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, args[0])
    return builder.gep(array.data, [context.cast(builder, args[1], signature.args[1], types.intp)])


def _widen(context: Any, builder: Any, value: Any, numba_type: Any) -> Any:
    if numba_type == _vector:
        return value
    scalar = context.cast(builder, value, numba_type, types.float32)
    first = builder.insert_element(_FLOATS(None), scalar, _INT32(0))
    return builder.shuffle_vector(first, first, _INTS(None))


def _call(builder: Any, name: str, *vectors: Any) -> Any:
    kind = ir.FunctionType(_FLOATS, [_FLOATS] * len(vectors))
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v{LANES}f32")
    return builder.call(function, vectors)


@intrinsic
def load(_: Any, array: Any, offset: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = _address(context, builder, signature, args)
        return builder.load(builder.bitcast(address, _FLOATS.as_pointer()), align=4, typ=_FLOATS)

    return _vector(array, offset), build


@intrinsic
def store(_: Any, array: Any, offset: Any, value: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = _address(context, builder, signature, args)
        builder.store(args[2], builder.bitcast(address, _FLOATS.as_pointer()), align=4)

    return types.void(array, offset, value), build


@intrinsic
def broadcast(_: Any, array: Any, offset: Any) -> Any:
    """One element of `array` in every lane."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        scalar = builder.load(_address(context, builder, signature, args), typ=ir.FloatType())
        return _widen(context, builder, scalar, types.float32)

    return _vector(array, offset), build


@intrinsic
def prefetch(_: Any, array: Any, offset: Any) -> Any:
    """Ask for a line in the second-level cache. Any offset is safe."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = builder.bitcast(_address(context, builder, signature, args), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [address.type, _INT32, _INT32, _INT32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, _INT32(0), _INT32(2), _INT32(1)])

    return types.void(array, offset), build


def _lanewise(operation: Callable[..., Any]) -> Any:
    """An intrinsic of two operands, of which scalars are first copied to every lane."""

    @intrinsic
    def apply(_: Any, left: Any, right: Any) -> Any:
        def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            pairs = zip(args, signature.args, strict=True)
            return operation(builder, *(_widen(context, builder, *pair) for pair in pairs))

        return _vector(left, right), build

    return apply


def _define_operator(python_operator: Any, instruction: str) -> None:
    apply = _lanewise(lambda builder, a, b: getattr(builder, instruction)(a, b, flags=["contract"]))

    @overload(python_operator)
    def implement(left, right):  # type: ignore[no-untyped-def]  # Numba compares signatures
        return (lambda left, right: apply(left, right)) if _vector in (left, right) else None


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")

# A NaN on the left stays a NaN.
maximum = _lanewise(lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), b, a))
minimum = _lanewise(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), b, a))


@intrinsic
def zeros(_: Any) -> Any:
    return _vector(), lambda *_: _FLOATS(None)


@intrinsic
def nearest_integer(_: Any, value: Any) -> Any:
    return _vector(value), lambda _, builder, __, args: _call(builder, "rint", *args)


@intrinsic
def power_of_two(_: Any, exponent: Any) -> Any:
    """2 to the power of whole numbers from -126 to 127, built in the exponent's bits."""

    def build(_: Any, builder: Any, __: Any, args: Any) -> Any:
        biased = builder.add(builder.fptosi(args[0], _INTS), _INTS([127] * LANES))
        return builder.bitcast(builder.shl(biased, _INTS([23] * LANES)), _FLOATS)

    return _vector(exponent), build


@helper
def store_all(array: Floats, offset: int, stride: int, values: Any) -> None:
    for index in range(len(values)):
        store(array, offset + index * stride, values[index])


@helper
def exp(x: Any) -> Any:
    """The exponential to a relative error of 1e-6, held between 2⁻⁶⁰ and 2⁶⁰."""
    exponent = minimum(maximum(x * 1.4426950408889634, -60), 60)
    whole = nearest_integer(exponent)
    r = (exponent - whole) * 0.6931471805599453
    series = 1 + r * (1 + r * (1 / 2 + r * (1 / 6 + r * (1 / 24 + r * (1 / 120 + r * (1 / 720))))))
    return power_of_two(whole) * series

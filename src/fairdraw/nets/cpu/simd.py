"""A vector of float32 lanes for Numba kernels.

Numba's own vectoriser gives up on loops that touch many arrays, and never keeps a tile of
accumulators in registers. With this type a kernel says so itself, and LLVM maps it to whatever
registers the CPU has. Offsets count the elements of a contiguous array and are not checked.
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
routine = njit(_nrt=False, error_model="numpy")
kernel = njit(parallel=True, cache=True, error_model="numpy")

_FEATURES = config.CPU_FEATURES or llvmlite.binding.get_host_cpu_features().flatten()
# Eight accumulators and their operands must fit the register file.
LANES = 32 if "+avx512f" in _FEATURES else 8
LINE = 16  # floats in a cache line
HAS_FLOAT16 = "-f16c" not in _FEATURES

_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_INT32 = ir.IntType(32)
_INTS = ir.VectorType(_INT32, LANES)
_HALVES = ir.VectorType(ir.IntType(16), LANES)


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
    """From float32, or from bfloat16 held as uint16."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = _address(context, builder, signature, args)
        kind = _HALVES if array.dtype == types.uint16 else _FLOATS
        value = builder.load(builder.bitcast(address, kind.as_pointer()), align=2, typ=kind)
        if kind == _HALVES:
            value = builder.shl(builder.zext(value, _INTS), _INTS([16] * LANES))
        return builder.bitcast(value, _FLOATS)

    return _vector(array, offset), build


@intrinsic
def store(_: Any, array: Any, offset: Any, value: Any) -> Any:
    """To float32, or to the nearest bfloat16 held as uint16."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address, value = _address(context, builder, signature, args), args[2]
        if array.dtype == types.uint16:
            bits = builder.add(builder.bitcast(value, _INTS), _INTS([1 << 15] * LANES))
            value = builder.trunc(builder.lshr(bits, _INTS([16] * LANES)), _HALVES)
        builder.store(value, builder.bitcast(address, value.type.as_pointer()), align=2)

    return types.void(array, offset, value), build


@intrinsic
def broadcast(_: Any, array: Any, offset: Any) -> Any:
    """One element of `array` in every lane."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        scalar = builder.load(_address(context, builder, signature, args), typ=ir.FloatType())
        return _widen(context, builder, scalar, types.float32)

    return _vector(array, offset), build


@intrinsic
def load_pair(_: Any, array: Any, offset: Any) -> Any:
    """2 × LANES numbers of any stored width, as two vectors. The widening is exact.

    Numba has no 16-bit floats, so int16 holds float16 and uint16 holds bfloat16. The latter
    alternates between the two vectors, which makes each of them one shift or one mask.
    """

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = _address(context, builder, signature, args)

        def read(element: Any, index: int) -> Any:
            kind = ir.VectorType(element, LANES)
            start = builder.gep(address, [_INT32(index * LANES)])
            return builder.load(builder.bitcast(start, kind.as_pointer()), align=1, typ=kind)

        if array.dtype == types.uint16:
            both = read(_INT32, 0)
            low = builder.shl(both, _INTS([16] * LANES))
            high = builder.and_(both, _INTS([-(1 << 16)] * LANES))
            pair = [builder.bitcast(bits, _FLOATS) for bits in (low, high)]
        elif array.dtype == types.int16:
            pair = [builder.fpext(read(ir.HalfType(), index), _FLOATS) for index in (0, 1)]
        elif array.dtype == types.int8:
            pair = [builder.sitofp(read(ir.IntType(8), index), _FLOATS) for index in (0, 1)]
        else:
            pair = [read(ir.FloatType(), index) for index in (0, 1)]
        return context.make_tuple(builder, signature.return_type, pair)

    return types.UniTuple(_vector, 2)(array, offset), build


def _prefetcher(count_lines: Callable[[int], int]) -> Any:
    """An intrinsic that asks for lines in the second-level cache. Any offset is safe."""

    @intrinsic
    def fetch(_: Any, array: Any, offset: Any) -> Any:
        def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
            start = builder.bitcast(_address(context, builder, signature, args), cgutils.voidptr_t)
            kind = ir.FunctionType(ir.VoidType(), [start.type, _INT32, _INT32, _INT32])
            function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
            for line in range(count_lines(array.dtype.bitwidth)):
                address = builder.gep(start, [_INT32(4 * LINE * line)])
                builder.call(function, [address, _INT32(0), _INT32(2), _INT32(1)])

        return types.void(array, offset), build

    return fetch


prefetch = _prefetcher(lambda bits: 1)
prefetch_pair = _prefetcher(lambda bits: max(1, 2 * LANES * bits // (32 * LINE)))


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


def _larger(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", a, b), b, a)


# A NaN on the left stays a NaN.
maximum = _lanewise(_larger)
minimum = _lanewise(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), b, a))


def _across_lanes(operation: Callable[..., Any]) -> Any:
    """An intrinsic that folds a vector to one number, by halves and so in a fixed order."""

    @intrinsic
    def fold(_: Any, vector: Any) -> Any:
        def build(_: Any, builder: Any, __: Any, args: Any) -> Any:
            value, half = args[0], LANES
            while half := half // 2:
                other = builder.shuffle_vector(
                    value, value, _INTS([i ^ half for i in range(LANES)])
                )
                value = operation(builder, value, other)
            return builder.extract_element(value, _INT32(0))

        return types.float32(vector), build

    return fold


lane_sum = _across_lanes(lambda builder, a, b: builder.fadd(a, b))
lane_max = _across_lanes(_larger)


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

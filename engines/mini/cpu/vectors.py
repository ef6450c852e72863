"""What Numba has no words for: vectors, prefetching and atomic operations.

An `intrinsic` writes LLVM's own instructions. They name no processor, so LLVM turns them into AVX or into Arm's NEON.
"""

from collections.abc import Iterable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

TRIPLE, _, FEATURES = cpu_target.target_context.codegen().magic_tuple()
INT8, INT16, INT32, INDEX = map(ir.IntType, (8, 16, 32, 64))
HALF = ir.HalfType()
FLOAT = ir.FloatType()
CACHE_LINE = 64  # bytes


class Code:
    """Writes an intrinsic's instructions, with `builder` or with the shorthands below."""

    def __init__(self, context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        self.context = context
        self.builder = builder
        self.kinds = signature.args
        self.values = values

    def array(self, argument: int) -> Any:
        return self.context.make_array(self.kinds[argument])(self.context, self.builder, self.values[argument])

    def length(self, argument: int, axis: int = 0) -> ir.Value:
        return self.builder.extract_value(self.array(argument).shape, axis)

    def address(self, argument: int, *index: ir.Value | int) -> ir.Value:
        """Of one element of the array that is the intrinsic's argument of this number."""
        indices = [INDEX(at) if isinstance(at, int) else at for at in index]
        return cgutils.get_item_pointer(self.context, self.builder, self.kinds[argument], self.array(argument), indices)

    def advance(self, address: ir.Value, count: ir.Value | int, size: int = 1) -> ir.Value:
        """The address that lies `count` times `size` bytes further on."""
        offset = self.builder.mul(INDEX(count) if isinstance(count, int) else count, INDEX(size))
        return self.builder.gep(self.builder.bitcast(address, INT8.as_pointer()), [offset])

    def load(self, address: ir.Value, element: ir.Type, lanes: int) -> ir.Value:
        return self.builder.load(self.builder.bitcast(address, ir.VectorType(element, lanes).as_pointer()), align=1)

    def store(self, vector: ir.Value, address: ir.Value) -> None:
        self.builder.store(vector, self.builder.bitcast(address, vector.type.as_pointer()), align=1)

    def shuffle(self, first: ir.Value, lanes: Iterable[int], second: ir.Value | None = None) -> ir.Value:
        """A vector of the chosen lanes. Those of `second` are numbered after those of `first`."""
        chosen = list(lanes)
        return self.builder.shuffle_vector(first, second or first, ir.VectorType(INT32, len(chosen))(chosen))

    def broadcast(self, address: ir.Value, lanes: int) -> ir.Value:
        """One float in every lane."""
        return self.shuffle(self.load(address, FLOAT, 1), [0] * lanes)

    def zeros(self, element: ir.Type, lanes: int) -> ir.Value:
        """A variable for a running sum, which LLVM keeps in registers."""
        return cgutils.alloca_once_value(self.builder, ir.VectorType(element, lanes)(None))

    def add_to(self, variable: ir.Value, vector: ir.Value) -> None:
        add = self.builder.fadd if vector.type.element == FLOAT else self.builder.add
        self.builder.store(add(self.builder.load(variable), vector), variable)

    def prefetch(self, address: ir.Value) -> None:
        """Start to bring a cache line in from memory, without waiting for it. Any address is allowed."""
        arguments = [self.advance(address, 0), INT32(0), INT32(3), INT32(1)]  # to read, in the nearest cache, as data
        kind = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
        self.builder.call(cgutils.get_or_insert_function(self.builder.module, kind, "llvm.prefetch.p0"), arguments)


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    def write(*arguments: Any) -> None:
        code = Code(*arguments)
        code.prefetch(code.address(0, code.values[1]))

    return types.void(array, types.int64), write


@intrinsic
def atomic_add(_: Any, array: Any, index: Any, amount: Any) -> Any:
    """Add to array[index] as one indivisible operation, and return what it held before."""

    def write(*arguments: Any) -> ir.Value:
        code = Code(*arguments)
        return code.builder.atomic_rmw("add", code.address(0, code.values[1]), code.values[2], "acq_rel")

    return types.int64(array, types.int64, types.int64), write


@intrinsic
def atomic_read(_: Any, array: Any, index: Any) -> Any:
    """Read array[index]. Whatever a thread wrote before it added to that number is visible afterwards."""

    def write(*arguments: Any) -> ir.Value:
        code = Code(*arguments)
        return code.builder.load_atomic(code.address(0, code.values[1]), "acquire", align=8)

    return types.int64(array, types.int64), write

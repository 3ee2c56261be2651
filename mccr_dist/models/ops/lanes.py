"""Vector instructions for Numba kernels, which compile a short loop of a fixed length to scalar ones."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic


@intrinsic(prefer_literal=True)
def add_scaled(_: Any, target: Any, start: Any, source: Any, first: Any, times: Any, count: Any) -> Any:
    """`target.flat[start : start + count] += times * source.flat[first : first + count]`, with no check of bounds.

    The arrays are contiguous float32, and `count` is a constant.
    """
    contiguous = all(one.dtype == types.float32 and one.layout == "C" for one in (target, source))
    if not contiguous or not isinstance(count, types.IntegerLiteral):
        return None
    vector = ir.VectorType(ir.FloatType(), count.literal_value)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        def place(array: int) -> Any:
            data = context.make_array(signature.args[array])(context, builder, values[array]).data
            return builder.bitcast(builder.gep(data, [values[array + 1]]), vector.as_pointer())

        lane = builder.insert_element(vector(None), values[4], ir.IntType(32)(0))
        repeated = builder.shuffle_vector(lane, lane, ir.VectorType(ir.IntType(32), vector.count)(None))
        product = builder.fmul(builder.load(place(2), align=4), repeated, flags=["contract"])
        builder.store(builder.fadd(builder.load(place(0), align=4), product, flags=["contract"]), place(0), align=4)

    return types.void(target, types.intp, source, types.intp, types.float32, count), generate

"""RGB pixels as three float32 vectors inside kernels, whichever way they are stored.

Arrays are C-contiguous uint8, float32 or float64, indexed flat, and every access obeys
`NUMBA_BOUNDSCHECK`. A pixel's red is at `index`. With `depth` 1 its green and blue are `area` items
further each; otherwise they follow it, and the next pixel is `depth` items on.
"""

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.types.containers import UniTuple
from numba.extending import intrinsic

from vecprep._ops.numba.copying import load_vector, store_vector
from vecprep._ops.numba.images.moves import load_triples, store_triples
from vecprep._ops.numba.jit import inline
from vecprep._ops.numba.simd import LANES, Vector, address, shuffle
from vecprep._ops.stage import BLUE_WEIGHT, RED_WEIGHT

_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_WORDS = ir.VectorType(ir.IntType(32), LANES)
_RGB = UniTuple(Vector(types.float32), 3)
_INTP = types.intp


class _Access:
    """Emits the choice between planes, packed RGB, and one item at a time for all the rest."""

    def __init__(self, context: Any, builder: Any, array_type: Any, args: Any) -> None:
        self._context, self._builder, self._array_type = context, builder, array_type
        self._array, self._index, self._depth, self._area, self._count = args[:5]
        self.lane = context.get_data_type(array_type.dtype)
        self.is_bytes = array_type.dtype == types.uint8

    def emit(self, planar: Any, packed: Any, scattered: Any) -> None:
        builder, constant = self._builder, self._index.type
        is_whole = builder.icmp_signed(">=", self._count, constant(LANES))
        done = builder.append_basic_block("accessed")
        for depth, emit_case in ((3, packed), (1, planar)):
            has_depth = builder.icmp_signed("==", self._depth, constant(depth))
            with builder.if_then(builder.and_(is_whole, has_depth)):
                emit_case()
                builder.branch(done)
        scattered()
        builder.branch(done)
        builder.position_at_end(done)

    def packed_address(self) -> Any:
        return self._address(self._index, 3 * LANES)

    def plane_address(self, channel: int) -> Any:
        offset = self._builder.mul(self._area, self._area.type(channel))
        return self._address(self._builder.add(self._index, offset), LANES)

    def for_each_item(self, visit: Any) -> None:
        """Call `visit(channel, lane, address)` in a loop over the pixels."""
        builder, constant = self._builder, self._index.type
        is_planar = builder.icmp_signed("==", self._depth, constant(1))
        stride = builder.select(is_planar, self._area, constant(1))
        is_short = builder.icmp_signed("<", self._count, constant(LANES))
        count = builder.select(is_short, self._count, constant(LANES))
        with cgutils.for_range(builder, count) as loop:
            red = builder.add(self._index, builder.mul(loop.index, self._depth))
            for channel in range(3):
                index = builder.add(red, builder.mul(stride, constant(channel)))
                visit(channel, loop.index, self._address(index, 1))

    def to_floats(self, vector: Any) -> Any:
        if self.is_bytes:
            words = vector if vector.type == _WORDS else self._builder.zext(vector, _WORDS)
            return self._builder.sitofp(words, _FLOATS)
        return vector if vector.type == _FLOATS else self._builder.fptrunc(vector, _FLOATS)

    def from_floats(self, vector: Any) -> Any:
        builder, items = self._builder, ir.VectorType(self.lane, LANES)
        if self.is_bytes:  # adding 2^23 leaves the rounded value in the low bytes of each word
            return builder.bitcast(builder.fadd(vector, _FLOATS([2.0**23] * LANES)), _WORDS)
        return vector if items == _FLOATS else builder.fpext(vector, items)

    def _address(self, index: Any, count: int) -> Any:
        return address(self._context, self._builder, self._array_type, self._array, index, count)


@intrinsic
def load_rgb(typing: Any, array: Any, index: Any, depth: Any, area: Any, count: Any) -> Any:
    """Read `min(count, LANES)` pixels; the other lanes are 0."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        access = _Access(context, builder, array, args)
        slots = [cgutils.alloca_once(builder, _FLOATS) for _ in range(3)]

        def planar() -> None:
            for channel, slot in enumerate(slots):
                items = load_vector(builder, access.plane_address(channel), access.lane, LANES)
                builder.store(access.to_floats(items), slot)

        def packed() -> None:
            if access.is_bytes:
                words = load_triples(builder, access.packed_address())
                shifted = [builder.lshr(words, _WORDS([bits] * LANES)) for bits in (0, 8, 24)]
                channels = [builder.and_(vector, _WORDS([255] * LANES)) for vector in shifted]
            else:
                items = load_vector(builder, access.packed_address(), access.lane, 3 * LANES)
                channels = [shuffle(builder, items, range(c, 3 * LANES, 3)) for c in range(3)]
            for vector, slot in zip(channels, slots, strict=True):
                builder.store(access.to_floats(vector), slot)

        def scattered() -> None:
            items = ir.VectorType(access.lane, LANES)
            buffers = [cgutils.alloca_once_value(builder, items(None)) for _ in slots]

            def visit(channel: int, lane: Any, pointer: Any) -> None:
                buffer = builder.bitcast(buffers[channel], access.lane.as_pointer())
                builder.store(builder.load(pointer, align=1), builder.gep(buffer, [lane]))

            access.for_each_item(visit)
            for buffer, slot in zip(buffers, slots, strict=True):
                builder.store(access.to_floats(builder.load(buffer)), slot)

        access.emit(planar, packed, scattered)
        return context.make_tuple(builder, _RGB, [builder.load(slot) for slot in slots])

    return _RGB(array, _INTP, _INTP, _INTP, _INTP), generate


@intrinsic
def store_rgb(
    typing: Any, array: Any, index: Any, depth: Any, area: Any, count: Any, rgb: Any
) -> Any:
    """Write `min(count, LANES)` pixels. Values for uint8 must be in range, and are rounded."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        access = _Access(context, builder, array, args)
        channels = [access.from_floats(part) for part in cgutils.unpack_tuple(builder, args[5])]

        def as_items(vector: Any) -> Any:
            items = ir.VectorType(access.lane, LANES)
            return builder.trunc(vector, items) if access.is_bytes else vector

        def planar() -> None:
            for channel, vector in enumerate(channels):
                store_vector(builder, access.plane_address(channel), as_items(vector))

        def packed() -> None:
            red, green, blue = channels
            if access.is_bytes:
                words = builder.or_(red, builder.shl(green, _WORDS([8] * LANES)))
                words = builder.or_(words, builder.shl(blue, _WORDS([16] * LANES)))
                store_triples(builder, access.packed_address(), words)
                return
            pairs = shuffle(builder, red, range(2 * LANES), green)
            blues = shuffle(builder, blue, range(2 * LANES))
            order = [channel * LANES + lane for lane in range(LANES) for channel in range(3)]
            store_vector(builder, access.packed_address(), shuffle(builder, pairs, order, blues))

        def scattered() -> None:
            buffers = [cgutils.alloca_once_value(builder, as_items(part)) for part in channels]

            def visit(channel: int, lane: Any, pointer: Any) -> None:
                buffer = builder.bitcast(buffers[channel], access.lane.as_pointer())
                builder.store(builder.load(builder.gep(buffer, [lane])), pointer, align=1)

            access.for_each_item(visit)

        access.emit(planar, packed, scattered)

    return types.none(array, _INTP, _INTP, _INTP, _INTP, _RGB), generate


@intrinsic
def absolute(typing: Any, vector: Any) -> Any:
    """Drop the signs of a float32 vector."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits = builder.and_(builder.bitcast(args[0], _WORDS), _WORDS([2**31 - 1] * LANES))
        return builder.bitcast(bits, _FLOATS)

    return vector(vector), generate


@inline
def luma(red: Any, green: Any, blue: Any) -> Any:
    """Return the grey level of each lane."""
    # The weights add up to 1. In this form, rounding never takes a grey out of its range.
    return green + (red - green) * RED_WEIGHT + (blue - green) * BLUE_WEIGHT


@inline
def frame_start(frame: int, depth: int, area: int) -> int:
    """Return the index of the first red of an RGB frame, counting frames through the batch."""
    if depth == 1:
        return 3 * frame * area
    per_plane = depth // 3
    return frame // per_plane * area * depth + frame % per_plane * 3

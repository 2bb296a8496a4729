"""Accesses with a short stride, as whole vectors that are shuffled in registers."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.cpu.codegen.builder import Builder, Value, integer


def load(b: Builder, first: Value, like: Value, size: int, stride: int, mask: Value | None) -> Value:
    """Every `stride`th element from the address `first`, for a vector like `like` of elements of `size` bytes.

    Nothing is read outside the lanes that the mask leaves, nor beyond the first and the last.
    """
    lanes, places = like.lanes, [lane * stride for lane in range(like.lanes)]
    zeros, result = Value("zeroinitializer", like.element, lanes), like
    for start in range(min(places), max(places) + 1, lanes):
        start = min(start, max(places) + 1 - lanes)
        address = b.value(f"getelementptr {like.element}, {first}, i64 {start}", "ptr")
        if mask:
            order = [places.index(x) if x in places else lanes for x in range(start, start + lanes)]
            spread = b.shuffle(mask, b.opaque_false(lanes), order)
            piece = b.call(
                f"llvm.masked.load.{like.suffix}.p0", like, address, integer(size, "i32"), spread, zeros
            )
        else:
            piece = b.load(address, like.element, lanes, size)
        order = [lanes + x - start if 0 <= x - start < lanes else lane for lane, x in enumerate(places)]
        result = b.shuffle(result, piece, order)
    return result


def interleaved(b: Builder, vectors: Sequence[Value]) -> list[Value]:
    """The vectors that hold the first lane of each, then the second of each, and so on."""
    lanes, results = vectors[0].lanes, []
    for start in range(0, lanes * len(vectors), lanes):
        sources, result = [divmod(start + lane, len(vectors)) for lane in range(lanes)], vectors[0]
        for number, vector in enumerate(vectors):
            order = [lanes + x if owner == number else lane for lane, (x, owner) in enumerate(sources)]
            result = b.shuffle(result, vector, order)
        results.append(result)
    return results

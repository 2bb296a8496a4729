"""Indices as Python source, to evaluate sizes quickly at each call."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tilewright.ir.expr import Tensor
from tilewright.ir.index import Binary, Div, Idx, Max, Min, Mod, Polynomial, Symbol

_FORMS: dict[type, str] = {
    Div: "({} // ({} or 1))",
    Mod: "({} % ({} or 1))",
    Min: "min({}, {})",
    Max: "max({}, {})",
}


def python_source(index: Idx, names: Mapping[Any, str]) -> str:
    if isinstance(index, Polynomial):
        products = (
            " * ".join([str(factor), *(python_source(atom, names) for atom in term)])
            for term, factor in index.terms
        )
        return f"({' + '.join(products)})"
    if isinstance(index, Binary):
        return _FORMS[type(index)].format(python_source(index.left, names), python_source(index.right, names))
    return str(index) if isinstance(index, int) else names[index]


def symbol_sources(inputs: Sequence[object], names: Sequence[str]) -> dict[Symbol, str]:
    """For each symbol, the Python expression that takes its value from the inputs, which have these names."""
    sources = {x: name for x, name in zip(inputs, names, strict=True) if isinstance(x, Symbol)}
    for value, name in zip(inputs, names, strict=True):
        if isinstance(value, Tensor):
            for method, sizes in (("size", value.shape), ("stride", value.strides)):
                for dim, size in enumerate(sizes):
                    if isinstance(size, Symbol):
                        sources.setdefault(size, f"{name}.{method}({dim})")
    return sources


def size_function(indices: Sequence[Idx], symbols: Sequence[Symbol]) -> Callable[..., list[int]]:
    """A function from the values of the symbols to the values of the indices."""
    names = {symbol: f"s{number}" for number, symbol in enumerate(symbols)}
    distinct = {index: number for number, index in enumerate(dict.fromkeys(indices))}
    evaluate = eval(
        f"lambda {', '.join(names.values())}: [{', '.join(python_source(i, names) for i in distinct)}]"
    )
    positions = [distinct[index] for index in indices]
    return lambda *sizes: list(map(evaluate(*sizes).__getitem__, positions))

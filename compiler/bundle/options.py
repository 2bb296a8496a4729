"""The backend's options, as a bundle takes them."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tilewright.options import OptionError, Options, parse_options

if TYPE_CHECKING:
    from tilewright.passes.quant.formats import Format


def bundle_options(options: Mapping[str, Any], targets: Sequence[str], is_quantised: bool = False) -> Options:
    """Weights are frozen unless that is turned off. They are never freed: the check needs them.

    A model that `is_quantised` has weights in formats of its own, with no option to say so.
    """
    for target in targets:
        Options(target=target)
    named = {key: value for key, value in options.items() if key != "mode"}
    if is_quantised and not named.get("weights"):
        named["weights"] = {"*": None}
    parsed = parse_options({"freeze": True, **named}, options.get("mode"))
    return dataclasses.replace(parsed, free_weights=False)


def cache_format(name: str) -> Format:
    """The format of a KV cache. Each group must stand alone, since tokens are added one at a time."""
    from tilewright.passes.quant.formats import PER_TENSOR, FormatError, format_named

    try:
        format = format_named(name)
    except FormatError as error:
        raise OptionError(f"option 'kv_cache': {error}") from None
    if format.group in (PER_TENSOR, 1) or format.group > 256 or {*format.extras} - {"scales", "offsets"}:
        raise OptionError(f"a KV cache can't be {name}: it needs groups of 2 to 256 that share no scale")
    return format

"""The backend's options, as a bundle takes them."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from tilewright.options import Options, parse_options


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

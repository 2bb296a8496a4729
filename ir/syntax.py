"""What the printer and the parser agree on, beside the grammar."""

from __future__ import annotations

import json
import re

from tilewright.ir.ops import FOLDS, RECURRENCE

VERSION = 1

KEYWORDS = frozenset(
    {"tilewright", "program", "kernel", "tiles"}
    | {"symbol", "in", "hint", "input", "extern", "parameter", "scratch", "opaque", "strides", "let"}
    | {"def", "from", "for", "combine", "atomic", "when", "call", "origin", "update", "return"}
    | {"grid", "lane", "width", "vector", "var", "store", "prefetch", "unroll", "if"}
    | {"true", "false", "none", "inf", "nan"}
)

# How tightly each kind of text binds.
OR, XOR, AND, COMPARISON, SUM, PRODUCT, UNARY, ATOM = range(8)

INFIX = {
    "or": ("|", OR),
    "xor": ("^", XOR),
    "and": ("&", AND),
    "lt": ("<", COMPARISON),
    "le": ("<=", COMPARISON),
    "eq": ("==", COMPARISON),
    "ne": ("!=", COMPARISON),
    "add": ("+", SUM),
    "sub": ("-", SUM),
    "mul": ("*", PRODUCT),
    "div": ("/", PRODUCT),
}
PREFIX = {"neg": "-", "not": "~"}
SCANS = {kind: f"cum{kind}" for kind in FOLDS if kind != "serial"} | {RECURRENCE: RECURRENCE}
TILE_FOLDS = {op: f"fold_{op}" for op in FOLDS.values()}

_PLAIN = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


def quote(name: str) -> str:
    return name if _PLAIN.fullmatch(name) and name not in KEYWORDS else "@" + json.dumps(name)


def unquote(label: str) -> str:
    """The name in a label, without the `'2` that tells nodes of the same name apart."""
    label = re.sub(r"'[0-9]+\Z", "", label)
    return json.loads(label[1:]) if label.startswith("@") else label

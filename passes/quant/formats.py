"""Storage formats as data: what a code means, which values share a scale, and how the scale is kept."""

from __future__ import annotations

import enum
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TypeAlias

from tilewright.ir.dtypes import DType
from tilewright.passes import plugins
from tilewright.passes.errors import did_you_mean


class FormatError(ValueError):
    pass


@dataclass(frozen=True)
class Integer:
    """The values `low, low + 1, ... high`, times `unit`."""

    bits: int
    low: float
    high: float
    unit: float = 1

    @property
    def top_code(self) -> int:
        """The largest packed code, which counts from `low`."""
        return int(self.high - self.low)

    @property
    def largest(self) -> float:
        return self.high * self.unit


@dataclass(frozen=True)
class Float:
    """A sign, an exponent and a mantissa, with subnormals."""

    exponent: int
    mantissa: int

    @property
    def bits(self) -> int:
        return 1 + self.exponent + self.mantissa

    @property
    def bias(self) -> int:
        return (1 << self.exponent - 1) - 1

    @property
    def top_code(self) -> int:
        """The types of torch and ml_dtypes keep their last codes for infinity and NaN. Others use them all."""
        reserved = {(4, 3): 1, (5, 2): 4, (3, 4): 16}.get((self.exponent, self.mantissa), 0)
        return (1 << self.bits - 1) - 1 - reserved

    @property
    def largest(self) -> float:
        return self.values[self.top_code]

    @property
    def values(self) -> tuple[float, ...]:
        """The value of each code."""
        fields = (divmod(code, 1 << self.mantissa) for code in range(1 << self.bits - 1))
        positive = [math.ldexp(bool(e) + m / (1 << self.mantissa), max(e, 1) - self.bias) for e, m in fields]
        return (*positive, *(-value for value in positive))


@dataclass(frozen=True)
class Table:
    """An element whose code is a position in a list of values."""

    values: tuple[float, ...]  # ascending

    @property
    def bits(self) -> int:
        return (len(self.values) - 1).bit_length()

    @property
    def largest(self) -> float:
        return max(map(abs, self.values))


@dataclass(frozen=True)
class Half:
    """A 16-bit float, which needs no scale."""

    dtype: DType
    bits = 16


Element: TypeAlias = Integer | Float | Table | Half


@dataclass(frozen=True)
class ByteTable:
    """An element of up to 16 values as an integer one, so that one shuffle of bytes decodes many weights."""

    codes: tuple[int, ...]  # of the integer, for each code of the element
    element: Integer
    is_exact: bool  # or else each value is rounded to 8 bits


def byte_table(element: Element) -> ByteTable | None:
    if not isinstance(element, Float | Table) or element.bits > 4:
        return None
    unit = 1 / max(value.as_integer_ratio()[1] for value in element.values)
    is_exact = all(-128 <= value / unit <= 127 for value in element.values)
    unit = unit if is_exact else element.largest / 127
    steps = [round(value / unit) for value in element.values]
    low, high = min(steps), max(steps)
    return ByteTable(
        tuple(x - low for x in steps), Integer((high - low).bit_length(), low, high, unit), is_exact
    )


@dataclass(frozen=True)
class Plane:
    """Some of a code's bits, which are stored together."""

    low: int  # the first of the code's bits that it holds
    bits: int


def planes_of(element: Element) -> list[Plane]:
    """The planes of a code. Their widths are powers of two, so any code is dense and none straddles a word."""
    widths = [width for width in (16, 8, 4, 2, 1) if element.bits & width]
    return [Plane(sum(widths[:number]), width) for number, width in enumerate(widths)]


class Scale(enum.Enum):
    """How a group's scale is stored."""

    NONE = "none"
    BF16 = "bf16"  # it has the range of fp32, and codes are rounded after it, so its precision costs little
    F16 = "f16"
    F32 = "f32"
    POWER = "e8m0"  # a power of two, by the OCP Microscaling spec
    E4M3 = "e4m3"  # times one fp32 scale for the whole tensor
    BLOCK = "i8"  # a signed byte, times an f16 for each superblock. Offsets are stored in the same way.

    @property
    def dtype(self) -> DType:
        return DType.__members__.get(self.value, DType.u8)


E4M3 = Float(4, 3)
PER_CHANNEL, PER_TENSOR = 0, -1
SUPERBLOCK = 256  # values


@dataclass(frozen=True)
class Format:
    """A way to store weights. A value is its element, times its group's scale, plus its group's offset if any."""

    name: str
    element: Element
    scale: Scale = Scale.BF16
    group: int = PER_CHANNEL
    has_offset: bool = False
    has_zero_point: bool = False  # the offset is stored as the code that stands for 0

    @property
    def offset_dtype(self) -> DType:
        return DType.u8 if self.has_zero_point else self.scale.dtype

    @property
    def extras(self) -> tuple[str, ...]:
        """What is stored beside the codes."""
        has = {
            "scales": self.scale is not Scale.NONE,
            "offsets": self.has_offset,
            "tensor_scale": self.scale is Scale.E4M3,
            "block_scales": self.scale is Scale.BLOCK,
            "block_offsets": self.scale is Scale.BLOCK and self.has_offset,
        }
        return tuple(name for name, present in has.items() if present)

    def bits_in(self, length: int) -> int:
        """The bits that a channel of some length takes, with its scales and offsets."""
        per_group = (
            self.scale.dtype.bits * ("scales" in self.extras) + self.offset_dtype.bits * self.has_offset
        )
        per_block = 16 * sum(name.startswith("block") for name in self.extras)
        groups, blocks = -(-length // self.group_size(length)), -(-length // SUPERBLOCK)
        return length * self.element.bits + groups * per_group + blocks * per_block

    def group_size(self, length: int) -> int:
        """The number of values that share a scale, in a channel of some length."""
        return min(self.group, length) if self.group > 0 else length


# The quantiles of a normal distribution, from Dettmers et al., "QLoRA" (2023).
_NF4 = Table(
    (
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
        *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
        *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
        *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
    )
)


def _mantissa(bits: int) -> Integer:
    """The element of a block float. It runs from -2 to 2, so the shared exponent is that of the largest value."""
    high = (1 << bits - 1) - 1
    return Integer(bits, -high, high, unit=2.0 ** (2 - bits))


def _unsigned(bits: int) -> Integer:
    return Integer(bits, 0, (1 << bits) - 1)


def _signed(bits: int) -> Integer:
    return Integer(bits, -(1 << bits - 1), (1 << bits - 1) - 1)


_IQ4 = Table((-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113))
GGUF_FORMATS = (
    Format("q4_0", _signed(4), Scale.F16, 32),
    Format("q4_1", _unsigned(4), Scale.F16, 32, has_offset=True),
    Format("q5_0", _signed(5), Scale.F16, 32),
    Format("q5_1", _unsigned(5), Scale.F16, 32, has_offset=True),
    Format("q8_0", _signed(8), Scale.F16, 32),
    Format("q4_k", _unsigned(4), Scale.BLOCK, 32, has_offset=True),
    Format("q5_k", _unsigned(5), Scale.BLOCK, 32, has_offset=True),
    Format("q6_k", _signed(6), Scale.BLOCK, 16),
    Format("iq4_nl", _IQ4, Scale.F16, 32),
)
_FIXED = (
    *GGUF_FORMATS,
    Format("bf16", Half(DType.bf16), Scale.NONE),
    Format("fp16", Half(DType.f16), Scale.NONE),
    Format("mxfp4", Float(2, 1), Scale.POWER, 32),
    Format("mxfp6", Float(2, 3), Scale.POWER, 32),
    Format("mxfp6_e2m3", Float(2, 3), Scale.POWER, 32),
    Format("mxfp6_e3m2", Float(3, 2), Scale.POWER, 32),
    Format("mxfp8", E4M3, Scale.POWER, 32),
    Format("mxfp8_e4m3", E4M3, Scale.POWER, 32),
    Format("mxfp8_e5m2", Float(5, 2), Scale.POWER, 32),
    Format("mxint8", _mantissa(8), Scale.POWER, 32),
    Format("nvfp4", Float(2, 1), Scale.E4M3, 16),
    Format("nvint4", Integer(4, -7, 7), Scale.E4M3, 16),
)
# A suffix can change the groups of these.
_FAMILIES = (
    *(Format(f"int{bits}", _unsigned(bits), has_offset=True) for bits in range(1, 9)),
    *(
        Format(f"zp{bits}", _unsigned(bits), Scale.F16, has_offset=True, has_zero_point=True)
        for bits in range(2, 9)
    ),
    Format("ternary", Integer(2, -1, 1)),
    Format("nf4", _NF4, group=64),
    *(Format(f"bfp{bits}", _mantissa(bits), Scale.POWER, 32) for bits in range(2, 9)),
    *(Format(f"e{e}m{m}", Float(e, m)) for e in range(1, 8) for m in range(7) if 2 <= e + m <= 7),
)
_NAME = re.compile(r"(?P<family>\w+?)(g(?P<group>[1-9]\d{0,8})|(?P<tensor>t))?(?P<symmetric>sym)?", re.ASCII)
_KNOWN = (
    "int1 to int8, zp2 to zp8, ternary, nf4, eXmY of 3 to 8 bits and bfp2 to bfp8, each with an optional group size "
    "(int4g32) or t for one scale per tensor, and sym for an int with no zero point (int4g32sym); "
    f"{', '.join(x.name for x in _FIXED)}"
)


def format_named(name: str) -> Format:
    if isinstance(name, str) and (found := _find(name)):
        return found
    own = list(plugins.registered("format"))
    names = [*own, *(x.name for x in (*_FIXED, *_FAMILIES))]
    guess = did_you_mean(name, names)
    raise FormatError(f"unknown format {name!r}{guess}; valid formats: {', '.join([_KNOWN, *own])}")


def _find(name: str) -> Format | None:
    families = {x.name: x for x in _FAMILIES} | plugins.registered("format")
    if exact := ({x.name.upper(): x for x in GGUF_FORMATS} | {x.name: x for x in _FIXED} | families).get(
        name
    ):
        return exact
    parts = _NAME.fullmatch(name)
    if not parts or not (family := families.get(parts["family"])):
        return None
    if parts["symmetric"]:
        if not family.has_offset or family.has_zero_point:
            return None
        bits = family.element.bits
        element = Integer(1, -0.5, 0.5, unit=2) if bits == 1 else _signed(bits)
        family = replace(family, element=element, has_offset=False)
    group = PER_TENSOR if parts["tensor"] else int(parts["group"] or family.group)
    return replace(family, name=name, group=group)


def register_format(name: str, values: Iterable[float], group: int | None = None) -> None:
    """Add a format in which each code stands for one of 2 to 256 `values`, times a 16-bit scale.

    One scale serves `group` weights, or a whole channel. As in `int4g32`, a suffix to the name changes that.
    """
    if not isinstance(name, str) or not re.fullmatch(r"\w+", name, re.ASCII):
        raise FormatError(f"a format's name must be letters, digits and underscores, not {name!r}")
    # Programs could take the names of GGUF's formats and of zero points before those were built in.
    found = None if name in plugins.registered("format") else _find(name)
    if name == "auto" or (found and found.scale not in (Scale.F16, Scale.BLOCK)):
        raise FormatError(f"there is already a format named {name!r}")
    table = tuple(sorted({float(DType.f32.convert(float(value))) for value in values}))
    if not 2 <= len(table) <= 256 or not all(map(math.isfinite, table)):
        raise FormatError(f"the format {name!r} needs 2 to 256 different, finite values")
    if group is not None and not (type(group) is int and group > 0):
        raise FormatError(f"the group of the format {name!r} must be a positive integer, not {group!r}")
    plugins.register("format", name, Format(name, Table(table), group=group or PER_CHANNEL))

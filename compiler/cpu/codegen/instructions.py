"""The LLVM instructions for each pointwise op, with eager PyTorch's results at the edges."""

from __future__ import annotations

from tilewright.cpu.codegen.builder import PURE, Builder, Value, constant, element_of, integer
from tilewright.ir.dtypes import DType

_FLOAT_BINARY = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"}
_FLOAT_BINARY |= {"lt": "fcmp olt", "le": "fcmp ole", "eq": "fcmp oeq", "ne": "fcmp une"}
_FLOAT_INTRINSICS = {name: name for name in ("sqrt", "floor", "ceil", "trunc")}
_FLOAT_INTRINSICS |= {"abs": "fabs", "round": "roundeven", "fma": "fmuladd", "fused": "fma"}


class Instructions:
    """Translates pointwise ops to LLVM."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder

    def apply(self, op: str, args: list[Value], source: DType, result: DType) -> Value:
        """The result of a pointwise op. An integer divisor must not be zero."""
        if op == "where":
            return self.builder.select(*args)
        if op == "after":
            return args[0]
        if op == "cast":
            return self._cast(args[0], source, result)
        if op == "bitcast":
            return self.builder.convert("bitcast", args[0], element_of(result))
        return self._float(op, args) if source.is_float else self._integer(op, args, source)

    def _float(self, op: str, args: list[Value]) -> Value:
        b = self.builder
        if op in _FLOAT_BINARY:
            return b.binary(_FLOAT_BINARY[op], *args)
        if op in _FLOAT_INTRINSICS:
            return b.intrinsic(_FLOAT_INTRINSICS[op], *args)
        if op == "neg":
            return b.value(f"fneg {args[0]}", args[0].element, args[0].lanes)
        if op in ("max", "min"):
            # The first select is one x86 instruction, which keeps a NaN in `kept`. A constant needs no more.
            kept, other = args if args[0].text.startswith("%") else reversed(args)
            extreme = b.select(b.binary("fcmp ogt" if op == "max" else "fcmp olt", other, kept), other, kept)
            return b.select(b.binary("fcmp uno", other, other), other, extreme)
        raise ValueError(f"{op} is no instruction")

    def library_call(self, op: str, args: list[Value]) -> Value:
        """The C library's function for an op, called lane by lane."""
        b, args = self.builder, self.builder.alike(*args)
        like, lanes = Value("", args[0].element), args[0].lanes
        name = ("fmod" if op == "rem" else op) + "f" * (like.element == "float")
        each_lane = ([b.extract(x, lane) for x in args] for lane in range(max(lanes, 1)))
        results = [b.call(name, like, *operands, attributes=PURE) for operands in each_lane]
        return b.gather_lanes(results) if lanes else results[0]

    def _integer(self, op: str, args: list[Value], dtype: DType) -> Value:
        b, first, last = self.builder, args[0], args[-1]
        sign = "s" if dtype.is_signed else "u"
        match op:
            case "lt" | "le":
                return b.binary(f"icmp {sign}{op}", first, last)
            case "eq" | "ne":
                return b.binary(f"icmp {op}", first, last)
            case "max" | "min" if dtype is DType.bool:
                return b.binary("or" if op == "max" else "and", first, last)
            case "max" | "min":
                return b.intrinsic(sign + op, first, last)
            case "not":
                return b.binary("xor", first, -1)
            case "neg":
                return b.binary("sub", integer(0, first.element), first)
            case "abs":
                negative = b.binary(f"icmp {sign}lt", first, 0)
                return b.select(negative, self._integer("neg", args, dtype), first)
            case "shr" if dtype.is_signed:
                count = b.intrinsic("umin", last, integer(dtype.bits - 1, last.element))
                return b.binary("ashr", first, count)
            case "shl" | "shr":
                shifted = b.binary("shl" if op == "shl" else "lshr", first, last)
                return b.select(b.binary("icmp ult", last, dtype.bits), shifted, integer(0, first.element))
            case "quot" | "rem" if dtype.is_signed:
                # The lowest integer over -1 would trap.
                negates = b.binary("icmp eq", last, -1)
                divisor = b.select(negates, integer(1, last.element), last)
                if op == "rem":
                    return b.binary("srem", first, divisor)
                negated = self._integer("neg", [first], dtype)
                return b.select(negates, negated, b.binary("sdiv", first, divisor))
            case "quot" | "rem":
                return b.binary("udiv" if op == "quot" else "urem", first, last)
        return b.binary(op, first, last)

    def _cast(self, value: Value, source: DType, result: DType) -> Value:
        b, element = self.builder, element_of(result)
        if source is DType.bf16:
            value = b.convert("bitcast", b.binary("shl", b.convert("zext", value, "i32"), 16), "float")
        elif source is DType.f16:
            value = b.convert("fpext", value, "float")
        source = source.compute
        if result.is_half:
            single = self._cast(value, source, DType.f32)
            return self._to_bfloat(single) if result is DType.bf16 else b.convert("fptrunc", single, element)
        if result is DType.bool:
            return b.binary("fcmp une" if source.is_float else "icmp ne", value, constant(0, source))
        if source.is_float and result.is_float:
            return b.convert("fpext" if result.bits > source.bits else "fptrunc", value, element)
        if result.is_float:
            return b.convert("sitofp" if source.is_signed else "uitofp", value, element)
        if source.is_float:
            # As in eager, a narrow type wraps what a wide one holds. Past that, the result is arbitrary but fixed.
            wide = "i32" if result.is_signed and result.bits <= 32 else "i64"
            whole = b.convert("fptoui" if result is DType.u64 else "fptosi", value, wide)
            return b.convert("trunc", b.value(f"freeze {whole}", wide, value.lanes), element)
        narrows = result.bits < source.bits
        return b.convert("trunc" if narrows else "sext" if source.is_signed else "zext", value, element)

    def _to_bfloat(self, value: Value) -> Value:
        b = self.builder
        bits = b.convert("bitcast", value, "i32")
        to_even = b.binary("add", b.binary("and", b.binary("lshr", bits, 16), 1), 0x7FFF)
        is_nan = b.binary("fcmp uno", value, value)
        rounded = b.select(is_nan, integer(0x7FC00000, "i32"), b.binary("add", bits, to_even))
        return b.convert("trunc", b.binary("lshr", rounded, 16), "i16")

"""Arithmetic on one element, as a GPU does it: every float is rounded to its own type, and nothing traps."""

from __future__ import annotations

import re
import struct
from collections.abc import Sequence

from vllm_harness.gpu.triton.emitter import Emitter, machine_type, width_of
from vllm_harness.gpu.triton.ir import Operation, Untranslatable

Operand = tuple[str, str]  # an element type, and a name or a constant

# Bits of exponent and of fraction, the code of the largest number, and the code that overflow gives.
_NARROW = {"f16": (5, 10, 0x7BFF, 0x7C00), "f8E4M3FN": (4, 3, 0x7E, 0x7E), "f8E5M2": (5, 2, 0x7B, 0x7B)}
_INTEGER = {"addi": "add", "subi": "sub", "muli": "mul", "andi": "and", "ori": "or", "xori": "xor"}
_DIVIDING = {"divsi": "sdiv", "divui": "udiv", "remsi": "srem", "remui": "urem"}
_SHIFTING = {"shli": "shl", "shrui": "lshr", "shrsi": "ashr"}
_EXTREMES = {"minsi": "smin", "minui": "umin", "maxsi": "smax", "maxui": "umax"}
_FLOAT = {"addf": "fadd", "subf": "fsub", "mulf": "fmul", "divf": "fdiv", "precise_divf": "fdiv"}
_FLOAT |= {
    "remf": "frem",
    "add_rn": "fadd",
    "sub_rn": "fsub",
    "mul_rn": "fmul",
    "div_rn": "fdiv",
    "divide": "fdiv",
}
_INTRINSICS = {
    name: name for name in ("floor", "ceil", "sqrt", "fma", "trunc", "rint", "round", "copysign")
} | {
    "absf": "fabs",
    "fabs": "fabs",
    "precise_sqrt": "sqrt",
    "sqrt_rn": "sqrt",
    "nearbyint": "rint",
    **dict.fromkeys(("minnumf", "fmin"), "minnum"),
    **dict.fromkeys(("maxnumf", "fmax"), "maxnum"),
    "minimumf": "minimum",
    "maximumf": "maximum",
}
_IN_LIBM = {
    *("exp", "exp2", "exp10", "expm1", "log", "log2", "log10", "log1p", "sin", "cos", "tan", "tanh"),
    *("atan", "atan2", "erf", "pow", "fmod"),
}
_ASSEMBLY = {"tanh.approx": "tanh", "ex2.approx": "exp2", "lg2.approx": "log2", "rsqrt.approx": "rsqrt"}
_ASSEMBLY |= {"rcp.approx": "rcp", "div.full": "divf", "div.rn": "divf", "mul.rn": "mulf", "add.rn": "addf"}


def is_float(element: str) -> bool:
    return element[0] in "fb"


def _undefined(kind: str) -> int:
    """Return what stands for a result that Triton leaves undefined: a value that no kernel can count on."""
    return 0x5A5A5A5A5A5A5A5A % (1 << int(kind[1:]))


def double_constant(number: float) -> str:
    return "0x" + struct.pack(">d", number).hex()


class Numbers:
    def __init__(self, emit: Emitter) -> None:
        self._emit = emit

    def constant(self, element: str, literal: str) -> str:
        if not is_float(element):
            return literal
        kind = machine_type(element)
        if literal.startswith("0x"):  # the bits themselves
            bits = int(literal, 16)
            whole = "i64" if kind == "double" else "i32"
            return str(bits) if kind[0] == "i" else self._emit(f"bitcast {whole} {bits} to {kind}")
        return self.convert(("f64", double_constant(float(literal))), element)

    def widened(self, operand: Operand) -> Operand:
        """As a float or a double, with its machine type."""
        (element, bits), emit = operand, self._emit
        if element in ("f32", "f64"):
            return machine_type(element), bits
        if element == "bf16":
            return "float", emit(
                f"bitcast i32 {emit('shl i32 ' + emit(f'zext i16 {bits} to i32') + ', 16')} to float"
            )
        self._define_conversions(element)
        return "float", emit(f"call float @from_{element}({machine_type(element)} {bits})")

    def narrowed(self, number: Operand, element: str) -> str:
        (kind, name), emit = number, self._emit
        wanted = "double" if element == "f64" else "float"
        if kind != wanted:
            name = emit(f"{'fpext' if kind == 'float' else 'fptrunc'} {kind} {name} to {wanted}")
        if element in ("f32", "f64"):
            return name
        self._define_conversions(element)
        return emit(f"call {machine_type(element)} @to_{element}(float {name})")

    def convert(self, operand: Operand, element: str) -> str:
        return self.narrowed(self.widened(operand), element)

    def apply(self, operation: Operation, operands: Sequence[Operand], result: str) -> str:
        name = operation.name.rpartition(".")[2]
        if name == "extern_elementwise":
            symbol = operation.attribute("symbol").removeprefix("__nv_").removeprefix("fast_")
            name = re.sub(r"^f(?=add|sub|mul|div|sqrt)|^d(?=add|sub|mul|div|sqrt)", "", symbol)
            name = name if name in ("erf", "isinf") else name.removesuffix("f")
        elif name == "elementwise_inline_asm":
            name = self._meaning_of_assembly(operation)
        elif name == "clampf" and operation.attribute("propagateNan") == "all":
            name = "clamp_keeping_nan"
        if special := getattr(self, f"_do_{name}", None):
            answer: str = special(operation, operands, result)
            return answer
        if operands and is_float(operands[0][0]):
            return self.narrowed(self.float_function(name, [self.widened(item) for item in operands]), result)
        return self.integer_function(name, machine_type(result), *(item for _, item in operands))

    def integer_function(self, name: str, kind: str, *operands: str) -> str:
        emit, bits = self._emit, int(kind[1:] if kind[0] == "i" else 0)
        if name in ("absi", "abs"):
            return emit.call(f"llvm.abs.{kind}", kind, (kind, operands[0]), ("i1", "false"))
        if len(operands) != 2:
            raise Untranslatable(name)
        left, right = operands
        if name in _INTEGER:
            return emit(f"{_INTEGER[name]} {kind} {left}, {right}")
        if name in _EXTREMES:
            return emit.call(f"llvm.{_EXTREMES[name]}.{kind}", kind, (kind, left), (kind, right))
        if name in _DIVIDING:  # in twice the width and never by zero, either of which would trap here
            signed, wide = name.endswith("si"), f"i{min(64, 2 * bits)}"
            by_zero = emit(f"icmp eq {kind} {right}, 0")
            right = emit(f"select i1 {by_zero}, {kind} 1, {kind} {right}")
            left, right = (self._resized(item, kind, wide, signed=signed) for item in (left, right))
            result = self._resized(emit(f"{_DIVIDING[name]} {wide} {left}, {right}"), wide, kind)
            return emit(f"select i1 {by_zero}, {kind} {_undefined(kind)}, {kind} {result}")
        if name in _SHIFTING:
            inside = emit(f"icmp ult {kind} {right}, {bits}")
            beyond = emit(f"ashr {kind} {left}, {bits - 1}") if name == "shrsi" else "0"
            shifted = emit(f"{_SHIFTING[name]} {kind} {left}, {right}")
            return emit(f"select i1 {inside}, {kind} {shifted}, {kind} {beyond}")
        if name == "mulhiui":
            wide = f"i{2 * bits}"
            product = emit(
                f"mul {wide} {self._resized(left, kind, wide)}, {self._resized(right, kind, wide)}"
            )
            return self._resized(emit(f"lshr {wide} {product}, {bits}"), wide, kind)
        raise Untranslatable(name)

    def float_function(self, name: str, numbers: Sequence[Operand]) -> Operand:
        emit, (kind, first) = self._emit, numbers[0]
        if name in _FLOAT:
            return kind, emit(f"{_FLOAT[name]} {kind} {first}, {numbers[1][1]}")
        if name in _INTRINSICS:
            return kind, emit.call(
                f"llvm.{_INTRINSICS[name]}.{'f32' if kind == 'float' else 'f64'}", kind, *numbers
            )
        if name in _IN_LIBM:
            return kind, emit.call(name + "f" * (kind == "float"), kind, *numbers)
        if name == "negf":
            return kind, emit(f"fneg {kind} {first}")
        if name in ("rsqrt", "rcp"):
            divisor = self.float_function("sqrt", numbers)[1] if name == "rsqrt" else first
            return kind, emit(f"fdiv {kind} 1.0, {divisor}")
        if name == "clampf":
            return self.float_function("minnumf", [self.float_function("maxnumf", numbers[:2]), numbers[2]])
        if name == "clamp_keeping_nan":
            return self.float_function("minimumf", [self.float_function("maximumf", numbers[:2]), numbers[2]])
        raise Untranslatable(name)

    def _resized(self, name: str, kind: str, wanted: str, *, signed: bool = False) -> str:
        if kind == wanted:
            return name
        change = "trunc" if int(kind[1:]) > int(wanted[1:]) else "sext" if signed else "zext"
        return self._emit(f"{change} {kind} {name} to {wanted}")

    def _meaning_of_assembly(self, operation: Operation) -> str:
        text = operation.text.split('"')[1]
        if re.search("griddepcontrol|prefetch|fence|membar", text):
            return "nothing"
        meanings = [name for start, name in _ASSEMBLY.items() if start in text]
        if len(meanings) != 1 or text.count(";") > 1 or operation.attribute("packed_element") != "1":
            raise Untranslatable("inline assembly")
        return meanings[0]

    def _do_nothing(self, _: Operation, operands: Sequence[Operand], result: str) -> str:
        return "zeroinitializer"

    def _do_cmpi(self, operation: Operation, operands: Sequence[Operand], _: str) -> str:
        (element, left), (_, right) = operands
        return self._emit(f"icmp {operation.keyword} {machine_type(element)} {left}, {right}")

    def _do_cmpf(self, operation: Operation, operands: Sequence[Operand], _: str) -> str:
        (kind, left), (_, right) = map(self.widened, operands)
        return self._emit(f"fcmp {operation.keyword} {kind} {left}, {right}")

    def _do_select(self, _: Operation, operands: Sequence[Operand], result: str) -> str:
        kind, (condition, chosen, other) = machine_type(result), (name for _, name in operands)
        return self._emit(f"select i1 {condition}, {kind} {chosen}, {kind} {other}")

    def _do_extsi(self, operation: Operation, operands: Sequence[Operand], result: str) -> str:
        ((element, name),) = operands
        return self._resized(
            name, machine_type(element), machine_type(result), signed="extsi" in operation.name
        )

    def _do_extf(self, operation: Operation, operands: Sequence[Operand], result: str) -> str:
        emit, nearest, kind = self._emit, self.convert(operands[0], result), machine_type(result)
        if operation.attribute("rounding") != "rtz":
            return nearest
        if kind[0] != "i":
            raise Untranslatable(f"rounding toward zero to {result}")
        sizes = (
            self.float_function("absf", [self.widened(item)])[1] for item in ((result, nearest), operands[0])
        )
        has_grown = emit(f"fcmp ogt float {', '.join(sizes)}")  # the code before it is then the answer
        return emit(f"sub {kind} {nearest}, {emit(f'zext i1 {has_grown} to {kind}')}")

    def _do_sitofp(self, operation: Operation, operands: Sequence[Operand], result: str) -> str:
        kind = "double" if result == "f64" else "float"
        return self.narrowed(
            (kind, self._emit(f"{operation.name[-6:]} {' '.join(operands[0])} to {kind}")), result
        )

    def _do_fptosi(self, operation: Operation, operands: Sequence[Operand], result: str) -> str:
        """Outside the integer's range the result is undefined. A NaN gives 0, as it does on a GPU."""
        emit, number, cast = self._emit, self.widened(operands[0]), operation.name[-6:]
        bits, (kind, whole) = int(result[1:]), self.float_function("trunc", [number])
        low, high = (-(2 ** (bits - 1)), 2 ** (bits - 1)) if cast == "fptosi" else (0, 2**bits)
        below = emit(f"fcmp olt {kind} {whole}, {double_constant(low)}")
        outside = emit(f"or i1 {below}, {emit(f'fcmp oge {kind} {whole}, {double_constant(high)}')}")
        inside = self._to_integer(cast, number, result)
        return emit(f"select i1 {outside}, {result} {_undefined(result)}, {result} {inside}")

    def _do_llrint(self, _: Operation, operands: Sequence[Operand], result: str) -> str:
        return self._to_integer("fptosi", self.float_function("rint", [self.widened(operands[0])]), result)

    def _to_integer(self, cast: str, number: Operand, result: str) -> str:
        return self._emit.call(
            f"llvm.{cast}.sat.{result}.{'f32' if number[0] == 'float' else 'f64'}", result, number
        )

    def _do_bitcast(self, _: Operation, operands: Sequence[Operand], result: str) -> str:
        ((element, name),) = operands
        return self._emit(f"bitcast {machine_type(element)} {name} to {machine_type(result)}")

    def _do_isnan(self, _: Operation, operands: Sequence[Operand], result: str) -> str:
        kind, name = self.widened(operands[0])
        return self._resized(self._emit(f"fcmp uno {kind} {name}, 0.0"), "i1", result)

    def _do_isinf(self, operation: Operation, operands: Sequence[Operand], result: str) -> str:
        kind, size = self.float_function("absf", [self.widened(operands[0])])
        test = "oeq" if "inf" in operation.attribute("symbol") else "olt"
        return self._resized(self._emit(f"fcmp {test} {kind} {size}, 0x7FF0000000000000"), "i1", result)

    def _do_popc(self, _: Operation, operands: Sequence[Operand], result: str) -> str:
        kind = operands[0][0]
        return self._resized(self._emit.call(f"llvm.ctpop.{kind}", kind, operands[0]), kind, result)

    def _do_addptr(self, _: Operation, operands: Sequence[Operand], result: str) -> str:
        return self.advanced(*operands)

    def advanced(self, pointer: Operand, offset: Operand) -> str:
        steps = self._resized(offset[1], offset[0], "i64", signed=offset[0] != "i1")
        return self._emit(
            f"add i64 {pointer[1]}, {self._emit(f'mul i64 {steps}, {width_of(pointer[0][1:])}')}"
        )

    _do_extui = _do_trunci = _do_int_to_ptr = _do_ptr_to_int = _do_extsi
    _do_truncf = _do_fp_to_fp = _do_extf
    _do_uitofp, _do_fptoui, _do_float2int_rn = _do_sitofp, _do_fptosi, _do_llrint
    _do_float_as_int = _do_int_as_float = _do_float_as_uint = _do_uint_as_float = _do_bitcast
    _do_finite = _do_isfinited = _do_isinfd = _do_isinf
    _do_isnand, _do_popcll = _do_isnan, _do_popc

    def _define_conversions(self, element: str) -> None:
        if element != "bf16" and element not in _NARROW:
            raise Untranslatable(element)
        if element not in self._emit.declarations:
            self._emit.declarations[element] = _BFLOAT if element == "bf16" else _narrow_conversions(element)


_BFLOAT = """
define internal i16 @to_bf16(float %x) {
  %bits = bitcast float %x to i32
  %high = lshr i32 %bits, 16
  %odd = and i32 %high, 1
  %half = add i32 %odd, 32767
  %sum = add i32 %bits, %half
  %kept = lshr i32 %sum, 16
  %nan = fcmp uno float %x, 0.0
  %code = select i1 %nan, i32 32767, i32 %kept
  %result = trunc i32 %code to i16
  ret i16 %result
}"""


def _narrow_conversions(element: str) -> str:
    """Rounds to nearest even. A subnormal is rounded by adding a number whose last bit is its step."""
    exponent, fraction, largest, overflow = _NARROW[element]
    kind, bias, dropped, sign = (
        machine_type(element),
        2 ** (exponent - 1) - 1,
        23 - fraction,
        exponent + fraction,
    )
    magnitude, magic = 2**sign - 1, 2.0 ** (1 - bias + dropped)
    infinity = -1 if element.endswith("FN") else largest + 1
    return f"""
define internal float @from_{element}({kind} %x) {{
  %code = zext {kind} %x to i32
  %size = and i32 %code, {magnitude}
  %moved = shl i32 %size, {dropped}
  %rebiased = add i32 %moved, {(127 - bias) << 23}
  %normal = bitcast i32 %rebiased to float
  %steps = sitofp i32 %size to float
  %tiny = fmul float %steps, {double_constant(2.0 ** (1 - bias - fraction))}
  %is_tiny = icmp ult i32 %size, {1 << fraction}
  %finite = select i1 %is_tiny, float %tiny, float %normal
  %is_infinite = icmp eq i32 %size, {infinity}
  %special = select i1 %is_infinite, float 0x7FF0000000000000, float 0x7FF8000000000000
  %is_special = icmp ugt i32 %size, {largest}
  %positive = select i1 %is_special, float %special, float %finite
  %negative = fneg float %positive
  %is_negative = icmp ugt i32 %code, {magnitude}
  %result = select i1 %is_negative, float %negative, float %positive
  ret float %result
}}
define internal {kind} @to_{element}(float %x) {{
  %bits = bitcast float %x to i32
  %size = and i32 %bits, 2147483647
  %high = lshr i32 %size, {dropped}
  %odd = and i32 %high, 1
  %half = add i32 %odd, {(1 << dropped - 1) - 1 - ((127 - bias) << 23)}
  %sum = add i32 %size, %half
  %normal = lshr i32 %sum, {dropped}
  %positive = bitcast i32 %size to float
  %shifted = fadd float %positive, {double_constant(magic)}
  %shifted_bits = bitcast float %shifted to i32
  %tiny = sub i32 %shifted_bits, {struct.unpack("<i", struct.pack("<f", magic))[0]}
  %is_tiny = icmp ult i32 %size, {(128 - bias) << 23}
  %rounded = select i1 %is_tiny, i32 %tiny, i32 %normal
  %is_large = icmp ugt i32 %rounded, {largest}
  %finite = select i1 %is_large, i32 {overflow}, i32 %rounded
  %nan = fcmp uno float %x, 0.0
  %unsigned = select i1 %nan, i32 {magnitude}, i32 %finite
  %top = lshr i32 %bits, 31
  %sign = shl i32 %top, {sign}
  %code = or i32 %unsigned, %sign
  %result = trunc i32 %code to {kind}
  ret {kind} %result
}}"""

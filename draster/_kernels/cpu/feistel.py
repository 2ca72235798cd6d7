"""The rounds of `permutation.py` as LLVM's text, on vectors that LLVM cuts to the processor's."""

LANES = 64
NAME = "draster_feistel"

_WORDS, _HALVES = f"<{LANES} x i64>", f"<{LANES} x i32>"


def _splat(name: str, kind: str, value: str) -> str:
    vector = f"<{LANES} x {kind}>"
    return (
        f"%{name}.0 = insertelement {vector} poison, {kind} {value}, i32 0\n"
        f"%{name} = shufflevector {vector} %{name}.0, {vector} poison, {_HALVES} zeroinitializer"
    )


def _each(kind: str, value: int) -> str:
    return f"<{', '.join([f'{kind} {value}'] * LANES)}>"


# Permutes `count` values in place: a multiple of LANES, above 0. A round is two keys and a modulus.
SOURCE = f"""
%Round = type {{i32, i32, i32}}
define i64 @{NAME}(ptr %values, i64 %count, ptr %rounds, i64 %depth, i64 %bits, i64 %undo) {{
start:
  %back = icmp ne i64 %undo, 0
  {_splat("shift", "i64", "%bits")}
  %size = shl {_WORDS} {_each("i64", 1)}, %shift
  %mask = sub {_WORDS} %size, {_each("i64", 1)}
  br label %split
split:
  %i = phi i64 [0, %start], [%next, %join]
  %place = getelementptr i64, ptr %values, i64 %i
  %x = load {_WORDS}, ptr %place, align 8
  %wide_low = and {_WORDS} %x, %mask
  %wide_high = lshr {_WORDS} %x, %shift
  %low = trunc {_WORDS} %wide_low to {_HALVES}
  %high = trunc {_WORDS} %wide_high to {_HALVES}
  %first = select i1 %back, {_HALVES} %high, {_HALVES} %low
  %second = select i1 %back, {_HALVES} %low, {_HALVES} %high
  br label %round
round:
  %r = phi i64 [0, %split], [%later, %round]
  %u = phi {_HALVES} [%first, %split], [%v, %round]
  %v = phi {_HALVES} [%second, %split], [%new, %round]
  %at = getelementptr %Round, ptr %rounds, i64 %r
  %row = load %Round, ptr %at, align 4
  %one = extractvalue %Round %row, 0
  %two = extractvalue %Round %row, 1
  %three = extractvalue %Round %row, 2
  {_splat("key", "i32", "%one")}
  {_splat("other", "i32", "%two")}
  {_splat("modulus", "i32", "%three")}
  %a = xor {_HALVES} %v, %key
  %b = mul {_HALVES} %a, {_each("i32", 0x7FEB352D)}
  %c = lshr {_HALVES} %b, {_each("i32", 15)}
  %d = xor {_HALVES} %b, %c
  %e = add {_HALVES} %d, %other
  %f = mul {_HALVES} %e, {_each("i32", 0x846CA68B)}
  %g = lshr {_HALVES} %f, {_each("i32", 16)}
  %h = xor {_HALVES} %f, %g
  %hash = mul {_HALVES} %h, {_each("i32", 0x9E3779B1)}
  %wide_hash = zext {_HALVES} %hash to {_WORDS}
  %wide_modulus = zext {_HALVES} %modulus to {_WORDS}
  %product = mul {_WORDS} %wide_hash, %wide_modulus
  %top = lshr {_WORDS} %product, {_each("i64", 32)}
  %step = trunc {_WORDS} %top to {_HALVES}
  %opposite = sub {_HALVES} %modulus, %step
  %added = select i1 %back, {_HALVES} %opposite, {_HALVES} %step
  %sum = add {_HALVES} %u, %added
  %wrapped = sub {_HALVES} %sum, %modulus
  %less = icmp ult {_HALVES} %sum, %wrapped
  %new = select <{LANES} x i1> %less, {_HALVES} %sum, {_HALVES} %wrapped
  %later = add i64 %r, 1
  %again = icmp slt i64 %later, %depth
  br i1 %again, label %round, label %join
join:
  %new_low = select i1 %back, {_HALVES} %new, {_HALVES} %v
  %new_high = select i1 %back, {_HALVES} %v, {_HALVES} %new
  %bottom = zext {_HALVES} %new_low to {_WORDS}
  %upper = zext {_HALVES} %new_high to {_WORDS}
  %raised = shl {_WORDS} %upper, %shift
  %y = or {_WORDS} %raised, %bottom
  store {_WORDS} %y, ptr %place, align 8
  %next = add i64 %i, {LANES}
  %more = icmp slt i64 %next, %count
  br i1 %more, label %split, label %end
end:
  ret i64 0
}}
"""

"""Computes elementary functions on float32 vectors, to about one part in ten million."""

import math
from functools import reduce

from commutator.engines.torch.kernels.cpu.code import F32, I32, Value

# Below this the exponential counts as 0. Its products would soon be subnormal, which many CPUs handle slowly.
_LEAST_EXPONENT = -60.0
_GREATEST_EXPONENT = 88.0
# ln 2 is kept in two parts. The first has few bits, so that its multiples are exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
# These constants are from Abramowitz and Stegun, formula 7.1.26.
_ERF_SLOPE = 0.3275911
_ERF_TERMS = [0.0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429]


def _polynomial(x: Value, terms: list[float]) -> Value:
    """`terms` start with the constant one."""
    return reduce(lambda total, term: total.times_plus(x, term), terms[-3::-1], x.times_plus(terms[-1], terms[-2]))


def exp(x: Value) -> Value:
    """The result is exactly 1 at 0."""
    bounded = x.max(_LEAST_EXPONENT).min(_GREATEST_EXPONENT)
    twos = (bounded * math.log2(math.e)).apply("rint")
    rest = twos.times_plus(-_LN2_LOW, twos.times_plus(-_LN2_HIGH, bounded))
    power = _polynomial(rest, [1 / math.factorial(n) for n in range(7)]) * ((twos.to(I32) + 127) << 23).view(F32)
    return (x < _LEAST_EXPONENT).select(0.0, power)


def log(x: Value) -> Value:
    """The argument must be positive."""
    # Taking away the bits of the square root of a half leaves a mantissa on either side of 1.
    biased = (x.view(I32) + (0x3F800000 - 0x3F3504F3)) >> 23
    mantissa = (x.view(I32) - ((biased - 127) << 23)).view(F32)
    ratio = (mantissa - 1) / (mantissa + 1)
    series = ratio * _polynomial(ratio * ratio, [2 / n for n in (1, 3, 5, 7, 9)])
    return (biased - 127).to(F32).times_plus(math.log(2), series)


def minus_log_of_rest(x: Value) -> Value:
    """Computes `-log(1 - x)` so that it stays exact for a tiny `x`."""
    return (x < 1 / 32).select(_polynomial(x, [0, 1, 1 / 2, 1 / 3, 1 / 4, 1 / 5]), 0 - log(1 - x))


def sigmoid(x: Value) -> Value:
    return 1 / (1 + exp((0 - x).min(-_LEAST_EXPONENT)))


def tanh(x: Value) -> Value:
    return sigmoid(2 * x).times_plus(2.0, -1.0)


def normal_cdf(x: Value) -> Value:
    distance = x.apply("fabs") * math.sqrt(0.5)
    tail = 0.5 * _polynomial(1 / distance.times_plus(_ERF_SLOPE, 1.0), _ERF_TERMS) * exp(0 - distance * distance)
    return (x < 0).select(tail, 1 - tail)

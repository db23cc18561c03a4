"""Sets of numbers, written with a bounded count of digits so that each one ends and is finite."""

import json
import math
import re
from dataclasses import dataclass, replace
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache

INT64 = (-(1 << 63), (1 << 63) - 1)
_DECIMALS = 15
_MOST_DECIMALS = 30  # when a bound has more than `_DECIMALS`
_LARGEST = 10**21 - 1  # without an exponent
_EXPONENTS = range(-99, 100)
_MAX_LISTED = 300
_EXACT_IN_LLGUIDANCE = 10**15

Bound = tuple[Fraction, bool]  # a value, and whether the value itself is excluded


def exact(number: float | Decimal | Fraction) -> Fraction:
    """The number as it was written: 0.1 is one tenth."""
    return Fraction(repr(number)) if isinstance(number, float) else Fraction(number)


@dataclass(frozen=True)
class Numbers:
    integer: bool = False
    low: Bound | None = None
    high: Bound | None = None
    step: Fraction | None = None
    with_point: bool = False  # not a whole number

    def above(self, value: Fraction, *, exclusive: bool = False) -> "Numbers":
        return replace(self, low=max((value, exclusive), self.low or (value, False)))

    def below(self, value: Fraction, *, exclusive: bool = False) -> "Numbers":
        if self.high and (self.high[0], not self.high[1]) < (value, not exclusive):
            return self
        return replace(self, high=(value, exclusive))

    def multiple_of(self, step: Fraction) -> "Numbers":
        old = self.step or step
        numerator = math.lcm(old.numerator, step.numerator)
        return replace(self, step=Fraction(numerator, math.gcd(old.denominator, step.denominator)))

    def __contains__(self, number: float | Decimal | Fraction) -> bool:
        value = exact(number)
        return not (
            (value.denominator > 1 if self.integer else self.with_point and value.denominator == 1)
            or (self.low and (value, False) < self.low)
            or (self.high and (value, self.high[1]) > (self.high[0], False))
            or (self.step and value % self.step)
        )

    def simplest(self) -> str | None:
        """A member with few digits, close to zero. None when there is no member."""
        decimals, low, high, step = self._scaled()
        for zeros in range(decimals, -1, -1):
            unit = math.lcm(step, 10**zeros)
            nearest = max(-(-low // unit), min(0, high // unit)) * unit
            for value in (nearest, nearest + unit, nearest - unit):
                if low <= value <= high and not (self.with_point and value % 10**decimals == 0):
                    return _write(value, decimals)
        return None

    def around(self, value: Fraction) -> list[str]:
        """Spellings of the members next to `value` on either side. The grammar has some of them."""
        decimals, low, high, step = self._scaled()
        first, last, scaled = -(-low // step), high // step, value * 10**decimals
        found = []
        for target in (scaled, max(-_EXACT_IN_LLGUIDANCE, min(_EXACT_IN_LLGUIDANCE, scaled))):
            middle = max(first, min(last, target // step))
            found += [_write(n * step, decimals) for n in range(middle - 1, middle + 2) if first <= n <= last]
        if self.step and decimals:  # llguidance has some multiples of 0.25 only with both decimals
            found += [f"{Decimal(text):.{decimals}f}" for text in found]
        if value and not self.integer and not self.step:
            exponent = (Decimal(value.numerator) / value.denominator).adjusted()
            exponent = max(_EXPONENTS[0], min(_EXPONENTS[-1], exponent))
            limit = 10 ** (decimals + 1) - 1
            digits = max(-limit, min(limit, round(scaled / Fraction(10) ** exponent)))
            found.append(f"{_write(digits, decimals)}e{exponent}")
        return found

    @property
    def has_usable_step(self) -> bool:
        """llguidance finds a step's digits by multiplying a float by ten, and keeps them in 32 bits."""
        decimals, low, high, step = self._scaled()
        if step == 1 or (high - low) // step < _MAX_LISTED:
            return decimals <= _MOST_DECIMALS
        return step < 1 << 32 and math.prod([10] * decimals, start=step / 10**decimals) == step

    def few_integers(self) -> range | None:
        """The members, when they are integers and few enough to list."""
        _, low, high, step = self._scaled()
        is_short = self.integer and (high - low) // step < _MAX_LISTED
        return range(-(-low // step) * step, high + 1, step) if is_short else None

    def lark(self) -> str:
        """A terminal, or an inline schema when only llguidance's arithmetic can express the step."""
        decimals, low, high, step = self._scaled()
        if step == 1:
            terminal = f"/{self._range(decimals, low, high)}/"
        elif (high - low) // step < _MAX_LISTED:
            values = range(-(-low // step) * step, high + 1, step)
            terminal = "/" + "|".join(re.escape(_write(value, decimals)) for value in values) + "/"
        else:
            limit = max(_EXACT_IN_LLGUIDANCE, min(abs(low), abs(high)) * 10 if low * high > 0 else 0)
            low, high = max(low, -limit), min(high, limit)
            bounds = {"minimum": low, "maximum": high, "multipleOf": step}
            schema = {key: json.loads(_write(value, decimals)) for key, value in bounds.items()}
            schema |= {"type": "number" if decimals else "integer"}
            return "%json " + json.dumps(schema | {"x-guidance": {"whitespace_flexible": False}})
        return terminal + r" & /.*\.[0-9]*[1-9][0-9]*/" * self.with_point

    def _range(self, decimals: int, low: int, high: int) -> str:
        options = []
        if high >= 0:
            options.append(_magnitudes(max(low, 0), high, decimals))
        if low < 0:
            options.append("-" + _magnitudes(max(-high, 1), -low, decimals))
        if not self.integer and not self.step:
            options += self._scientific(1, decimals, low, high)
            options += self._scientific(-1, decimals, -high, -low)
        return "|".join(options)

    def _scientific(self, sign: int, decimals: int, low: int, high: int) -> list[str]:
        """A member from 1 to 10 may go on with any exponent whose whole decade is within the bounds.

        Other digits may not, or a model that wants 9 where 1 is the most would be led on to 9e-1.
        """
        low, high = max(low, 10**decimals), min(high, 10 ** (decimals + 1) - 1)
        exponents = _decades(sign, self.low, self.high)
        if low > high or not exponents:
            return []
        first, last = exponents[0], exponents[-1]
        signed = [r"\+?0?" + _magnitudes(max(first, 0), last, 0)] if last >= 0 else []
        signed += ["-0?" + _magnitudes(max(-last, 1), -first, 0)] if first < 0 else []
        return ["-" * (sign < 0) + f"{_magnitudes(low, high, decimals)}[eE]({'|'.join(signed)})"]

    def _scaled(self) -> tuple[int, int, int, int]:
        """The count of decimals, then the bounds and the step in units of the last decimal."""
        step = self.multiple_of(Fraction(1)).step if self.integer else self.step
        bounds = [bound[0] for bound in (self.low, self.high) if bound]
        # With more digits than a float holds, a number could round to a bound that is excluded.
        excluded = (len(str(int(abs(bound[0])))) - 1 for bound in (self.low, self.high) if bound and bound[1])
        usual = _DECIMALS - max(excluded, default=0)
        needed = (min(_decimals(bound) + 1, _MOST_DECIMALS) for bound in bounds)
        decimals = _decimals(step) if step else max([usual, *needed])
        scale = 10**decimals
        nearest = max(0, self.low[0] if self.low else 0, -self.high[0] if self.high else 0)
        largest = max(_LARGEST, 10 ** len(str(int(nearest))) * 10 - 1) * scale
        low, high = INT64 if self.integer else (-largest, largest)
        if self.low:
            value, exclusive = self.low
            low = max(low, math.floor(value * scale) + 1 if exclusive else math.ceil(value * scale))
        if self.high:
            value, exclusive = self.high
            high = min(high, math.ceil(value * scale) - 1 if exclusive else math.floor(value * scale))
        return decimals, low, high, int(step * scale) if step else 1


@lru_cache(maxsize=256)
def _decades(sign: int, low: Bound | None, high: Bound | None) -> list[int]:
    """The powers of ten that lie within the bounds together with the next."""
    bounded = Numbers(low=low, high=high)
    return [n for n in _EXPONENTS if all(Decimal(f"{sign}e{end}") in bounded for end in (n, n + 1))]


def _decimals(value: Fraction) -> int:
    return next((places for places in range(400) if 10**places % value.denominator == 0), 400)


def _write(value: int, decimals: int) -> str:
    whole, part = divmod(abs(value), 10**decimals)
    return "-" * (value < 0) + str(whole) + (f".{part:0{decimals}}".rstrip("0") if part else "")


def _magnitudes(low: int, high: int, decimals: int) -> str:
    """Unsigned decimals from `low` to `high`, both in units of the last decimal."""
    scale = 10**decimals
    (first, first_part), (last, last_part) = divmod(low, scale), divmod(high, scale)
    if first == last:
        return f"({first}{_fraction(first_part, last_part, decimals)})"
    options = []
    if first_part:
        options.append(f"{first}{_fraction(first_part, scale - 1, decimals)}")
        first += 1
    if last_part < scale - 1:
        options.append(f"{last}{_fraction(0, last_part, decimals)}")
        last -= 1
    if first <= last:
        wholes = (
            _digits(str(max(first, 10 ** (width - 1) if width > 1 else 0)), str(min(last, 10**width - 1)))
            for width in range(len(str(first)), len(str(last)) + 1)
        )
        options.append(f"({'|'.join(wholes)}){_fraction(0, scale - 1, decimals)}")
    return f"({'|'.join(options)})"


def _fraction(low: int, high: int, decimals: int) -> str:
    if not decimals:
        return ""
    digits = _digits(f"{low:0{decimals}}", f"{high:0{decimals}}", may_stop=True)
    return rf"(\.{digits})" + "?" * (low == 0)


def _digits(low: str, high: str, *, may_stop: bool = False) -> str:
    """Digit strings between two of one length. With `may_stop`, trailing zeros may be left out."""
    width = len(low)
    if low == "0" * width and high == "9" * width:
        return f"[0-9]{{{1 if may_stop else width},{width}}}"
    if high == "0" * width:
        return f"0{{{1 if may_stop else width},{width}}}"

    def then(first: str, least: str, most: str) -> str:
        if not least:
            return first
        return f"{first}({_digits(least, most, may_stop=may_stop)})" + "?" * (may_stop and not int(least))

    if low[0] == high[0]:
        return then(low[0], low[1:], high[1:])
    zeros, nines = "0" * (width - 1), "9" * (width - 1)
    first, last, options = int(low[0]), int(high[0]), []
    if low[1:] != zeros:
        options.append(then(low[0], low[1:], nines))
        first += 1
    if high[1:] != nines:
        options.append(then(high[0], zeros, high[1:]))
        last -= 1
    if first <= last:
        options.append(then(f"[{first}-{last}]", zeros, nines))
    return f"({'|'.join(options)})"

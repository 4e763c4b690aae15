"""Parses times, sizes and data rates with units, such as 50us, 64GiB and 10Gbit/s."""

import re
import unicodedata

from compiler.errors import InvalidArgumentError

_QUANTITY = re.compile(r"((?:\d+(?:_\d+)*\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*(.*)", re.DOTALL)
_TIME = re.compile(r"(n|nano|u|μ|micro|m|milli|)(?:s|secs?|seconds?)", re.IGNORECASE)
_RATE = re.compile(
    r"(ki?|mi?|gi?|ti?|kilo|mega|giga|tera|)(bits?|bytes?|b)"
    r"((?:\s*/|\s+per)\s*s(?:ec|econd)?|ps|e|)",
    re.IGNORECASE,
)
_SIZE = re.compile(r"((?i:[kmgt]i?|))B|((?i:[kmgt]i))")  # a bare 64G could be either
_DECIMALS = {"": 0, "m": 3, "milli": 3, "u": 6, "μ": 6, "micro": 6, "n": 9, "nano": 9}
_MULTIPLES = {"": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("", 1000), ("i", 1024))
}


def seconds(field: str, value: object) -> float:
    number, unit = _split(field, value, "us")
    examples = ("s", "ms") if number < 1 else ("us", "ms")
    if not unit and number == 0:
        return 0.0
    if not (match := _TIME.fullmatch(unit)):
        raise _bad_unit(field, value, number, unit, examples, "ns, us, ms or s")
    return number / 10.0 ** _DECIMALS[match[1].lower()]


def size(field: str, value: object) -> float:
    number, unit = _split(field, value, "GiB")
    if not (match := _SIZE.fullmatch(unit)):
        raise _bad_unit(field, value, number, unit, ("GB", "GiB"), "bytes")
    return number * _MULTIPLES[(match[1] or match[2] or "").lower()]


def bytes_per_second(field: str, value: object) -> float:
    number, unit = _split(field, value, "Gbit/s")
    examples = ("Gbit/s", "GB/s") if number < 1e6 else ("bit/s", "B/s")
    match = _RATE.fullmatch(unit)
    if not match or not (match[3] or match[2].lower().startswith("bit")):
        raise _bad_unit(field, value, number, unit, examples, "bits or bytes per second")
    prefix, amount, per = match.groups()
    prefix = prefix[0] if len(prefix) > 2 else prefix
    # Only its case tells b from B, which means nothing where all letters were given one case.
    if len(amount) == 1 and (per.isupper() != (per == "E") or re.fullmatch(r"[mgt]b/s", unit)):
        bits, whole = (f'"{number:g}{prefix.upper()}{word}/s"' for word in ("bit", "B"))
        raise InvalidArgumentError(
            f"{field} = {value!r} could be bits or bytes; write {bits} or {whole}"
        )
    is_bytes = amount == "B" or amount.lower().startswith("byte")
    return number * _MULTIPLES[prefix.lower()] / (1 if is_bytes else 8)


def _split(field: str, value: object, example: str) -> tuple[float, str]:
    match = _QUANTITY.fullmatch(unicodedata.normalize("NFKC", str(value)).strip())
    if not match or re.match(r"[,\d]", match[2]):
        raise InvalidArgumentError(
            f"{field} must be a number, not negative and with no comma or space in it, and a unit, "
            f'as in "2.5{example}"; got {value!r}'
        )
    return float(match[1]), match[2]


def _bad_unit(
    field: str, value: object, number: float, unit: str, examples: tuple[str, str], known: str
) -> InvalidArgumentError:
    problem = f"is not in {known}" if unit else "has no unit"
    fixes = " or ".join(f'"{number:g}{example}"' for example in examples)
    return InvalidArgumentError(f"{field} = {value!r} {problem}; write, say, {fixes}")

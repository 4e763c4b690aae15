"""Damages HLO text in the small ways that are most likely to slip past a verifier."""

import random
import re

_TOKEN = re.compile(r"[A-Za-z_][\w.\-]*|\d+|\S")
_NUMBERS = ["0", "1", "2", "3", "7", "-1", "-2", "33", "4294967296", "9223372036854775807"]
_NOISE = [*'{}()[],="%:\\x_?', "", "/*", "<=", "...", "ROOT ", "ENTRY ", "()", "{}", "token[]", "é"]
_TYPES = ["pred", "s8", "u32", "s64", "f16", "bf16", "f32", "f64", "c64", "f8e5m2", "token"]


def mutated(text: str, rng: random.Random) -> str:
    return rng.choice(_MUTATIONS)(text, rng)


def _replace_one(text, pattern, rng, replacement):
    matches = list(re.finditer(pattern, text))
    if not matches:
        return text
    match = rng.choice(matches)
    return text[: match.start()] + replacement(match, matches) + text[match.end() :]


def _swap(pattern):
    def mutation(text, rng):
        return _replace_one(text, pattern, rng, lambda _, others: rng.choice(others)[0])

    return mutation


def _choose(pattern, choices):
    return lambda text, rng: _replace_one(text, pattern, rng, lambda *_: rng.choice(choices))


def _everywhere(pattern, choices):
    """A change made consistently leaves most shapes in agreement."""

    def mutation(text, rng):
        old, new = rng.choice(re.findall(pattern, text) or [""]), rng.choice(choices)
        return re.sub(pattern, lambda match: new if match[0] == old else match[0], text)

    return mutation


def _attribute_number(text, rng):
    def changed(match, _):
        return _choose(r"\d+", _NUMBERS)(match[0], rng)

    return _replace_one(text, r"\w+=[{\[]*-?\d[^ ]*", rng, changed)


_MUTATIONS = [
    _choose(_TOKEN, _NOISE),
    _choose(r"\b\d+\b", _NUMBERS),
    _choose(r"(?m), \w+=(\{[^{}]*\}|\w+)", [""]),
    _choose(r"(?m)^.*\n", [""]),
    _swap(_TOKEN),
    _swap(r"(?<= )[a-z\-]+(?=\()"),  # opcodes
    _swap(r"(?<=[a-z])\([^()]*\)"),  # operand lists
    _swap(r"(?<=[( ])%?[\w.\-]+(?=[,)])"),  # operands
    _swap(r"(?<== )(\w+\[[\d,]*\](\{[\d,]*\})?|\([^()]*\))"),  # shapes
    _swap(r"(?<=\w=)(\{[^{}]*\}|[%\w.]+)"),  # attribute values
    _attribute_number,
    _attribute_number,
    _everywhere(r"\b(?:pred|[sufc]\d+|bf16)(?=\[)", _TYPES),
    _everywhere(r"(?<=[\[,])\d+(?=[,\]])", _NUMBERS[:5]),
    lambda text, rng: text[: rng.randrange(len(text) + 1)],
]

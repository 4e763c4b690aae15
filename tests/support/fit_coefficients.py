"""Fits the polynomials of the vector maths by Remez exchange, and prints their module.

python tests/support/fit_coefficients.py > compiler/lir/maths/coefficients.py
"""

import itertools

import mpmath as mp
import numpy as np

GRID = 400
ROUNDS = 12


def remez(target, weight, low, high, terms, lower_terms=0):
    """Minimises the largest `weight * (P / Q - target)`, where Q is 1 + `lower_terms` more."""
    steps = [(1 - mp.cospi(mp.mpf(2 * n + 1) / (2 * GRID))) / 2 for n in range(GRID)]
    xs = [low + (high - low) * step for step in steps]
    ys, ws = [target(x) for x in xs], [weight(x) for x in xs]
    count = terms + lower_terms + 1
    picks, q = [(2 * n + 1) * GRID // (2 * count) for n in range(count)], [1]
    for _ in range(ROUNDS):
        rows = [
            [xs[i] ** k for k in range(terms)]
            + [-ys[i] * xs[i] ** (k + 1) for k in range(lower_terms)]
            + [(-1) ** n * value(q, xs[i]) / ws[i]]
            for n, i in enumerate(picks)
        ]
        solution = list(mp.lu_solve(rows, [ys[i] for i in picks]))
        p, q = solution[:terms], [1, *solution[terms:-1]]
        errors = [w * (value(p, x) / value(q, x) - y) for x, y, w in zip(xs, ys, ws)]
        picks = alternating_peaks(errors, count)
    return p, q, max(map(abs, errors))


def value(coefficients, x):
    return sum(c * x**k for k, c in enumerate(coefficients))


def alternating_peaks(errors, count):
    runs = itertools.groupby(range(len(errors)), key=lambda i: errors[i] > 0)
    peaks = [max(run, key=lambda i: abs(errors[i])) for _, run in runs]
    while len(peaks) > count:
        peaks.pop(0 if abs(errors[peaks[0]]) < abs(errors[peaks[-1]]) else -1)
    return peaks


def of_square(function):
    return lambda z: function(mp.sqrt(z))


def odd_tail(function, *leading):
    """What follows the leading terms of an odd series, and the weight for a relative error."""
    power = 2 * len(leading) + 1
    return (
        of_square(lambda x: (function(x) - x * value(leading, x * x)) / x**power),
        of_square(lambda x: x**power / function(x)),
    )


def tables():
    """Each table's formula, its name, and its fit or a fit for each type."""
    exp = (lambda r: (mp.expm1(r) - r) / r**2, lambda r: r**2 / abs(mp.expm1(r)), -0.3467, 0.3467)
    yield "expm1(r) = r + r^2 P(r)", "EXP", {"F32": (*exp, 5), "F64": (*exp, 10)}

    tanh = (*odd_tail(mp.tanh, 1), 0, 0.03004)
    yield "tanh(r) = r + r^3 P(r^2)", "TANH", {"F32": (*tanh, 2), "F64": (*tanh, 6)}

    def log_ratio(s):
        return 2 * mp.atanh(s)

    log = (*odd_tail(log_ratio, 2), 0, 0.02944)
    yield "log((1 + s) / (1 - s)) = 2s + s^3 P(s^2)", "LOG", {"F32": (*log, 3), "F64": (*log, 7)}
    yield "The same, for f32 powers", "LOG_FOR_POWER", (*log, 4)
    tail = (*odd_tail(log_ratio, 2, mp.mpf(2) / 3), 0, 0.02944, 7)
    yield "The same as 2s + 2s^3 / 3 + s^5 P(s^2), for f64 powers", "LOG_TAIL", tail

    log2 = (lambda f: mp.log1p(f) / (f * mp.ln(2)), lambda f: 1, -0.29290, 0.41422, 12)
    yield "log2(1 + f) = f P(f), to guess f32 powers", "LOG2_FOR_GUESS", log2
    yield "2^r = P(r), likewise", "EXP2_FOR_GUESS", (lambda r: 2**r, lambda r: 2**-r, -0.5, 0.5, 8)

    sin = odd_tail(mp.sin, 1)
    fits = {"F32": (*sin, 0, 0.63, 3), "F64": (*sin, 0, 0.617, 6)}
    yield "sin(r) = r + r^3 P(r^2)", "SIN", fits
    cos = of_square(lambda r: (mp.cos(r) - 1 + r * r / 2) / r**4), lambda z: z * z
    fits = {"F32": (*cos, 0, 0.63, 3), "F64": (*cos, 0, 0.617, 6)}
    yield "cos(r) = 1 - r^2 / 2 + r^4 P(r^2)", "COS", fits
    atan = (*odd_tail(mp.atan, 1), 0, 1)
    yield "atan(t) = t + t^3 P(t^2)", "ATAN", {"F32": (*atan, 8), "F64": (*atan, 20)}

    erf = of_square(lambda x: mp.erf(x) / x), of_square(lambda x: x / mp.erf(x))
    yield "erf(x) = x P(x^2) / Q(x^2), for f32", "ERF_RATIO", (*erf, 0, 3.92**2, 6, 5)
    small = (lambda z: erf[0](z) - 1, erf[1], 0, 1, 12)
    yield "erf(x) = x + x P(x^2), for f64 below 1", "ERF_SMALL", small

    def of_ratio(function):
        return lambda t: function((1 + 3 * t) / (1 - t))

    large = of_ratio(lambda x: mp.erfc(x) * mp.exp(x * x)), of_ratio(lambda x: mp.exp(-x * x))
    formula = "erf(x) = 1 - exp(-x^2) P((x - 1) / (x + 3)), for f64 from 1"
    yield formula, "ERF_LARGE", (*large, 0, 5 / 9, 12)

    def scaled_erfc(t):
        x = 2 * (1 + t) / (1 - t)
        return mp.erfc(x) * mp.exp(x * x) * (x + 2)

    formula = "erfc(x) = exp(-x^2) P((x - 2) / (x + 2)) / (x + 2), for f32"
    yield formula, "ERFC", (scaled_erfc, lambda t: 1 / scaled_erfc(t), -1, 0.672, 10)


def spelled(fit, dtype=np.float64):
    p, q, error = remez(*fit)
    above, below = (f"({', '.join(str(dtype(float(c))) for c in part)})" for part in (p, q))
    return f"({above}, {below})" if len(q) > 1 else above, f"2^{float(mp.log(error, 2)):.1f}"


def main():
    print('"""Minimax polynomials, lowest power first. Written by fit_coefficients.py."""\n')
    print("from compiler.hlo.types import F32, F64")
    for formula, name, fits in tables():
        if isinstance(fits, dict):
            single, double = spelled(fits["F32"], np.float32), spelled(fits["F64"])
            text = f"{{F32: {single[0]}, F64: {double[0]}}}"
            error = f"{single[1]} and {double[1]}"
        else:
            text, error = spelled(fits)
        print(f"\n# {formula}, to {error}.\n{name} = {text}")


if __name__ == "__main__":
    with mp.workdps(60):
        main()

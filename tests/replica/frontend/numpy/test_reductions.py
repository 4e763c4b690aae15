"""Reductions, statistics, sorting and searching."""

import numpy as np
from traced_cases import agrees_with_numpy, sample

HOLES = np.array([[1, np.nan, 3, -2], [np.nan] * 4, [5, 0, 0, 7]], np.float32)
ARRAYS = {
    "x": sample("f4", 3, 4, 5),
    "v": sample("f4", 9),
    "w": sample("f4", 9, low=0.1),
    "long": sample("f8", 70),
    "h": sample("f2", 33),
    "z": sample("c8", 3, 4),
    "i": sample("i1", 4, 9, low=-9, high=9),
    "u": sample("u1", 9, high=6),
    "b": sample("?", 4, 5),
    "n": HOLES,
    "e": sample("f4", 0, 3),
    "q": np.array(0.3),
}

test_reductions = agrees_with_numpy(
    """
    np.sum(x), x.sum(1), x.sum((2, 0), keepdims=True), x.sum(()), np.sum(q), e.sum(0), z.sum(-1)
    i.sum(), u.sum(), b.sum(0), h.sum(), np.sum(b, dtype=np.float32), i.sum(dtype=np.int8)
    x.sum(2, where=b, initial=3), np.prod(v), i.prod(0), e.prod(0), np.sum(x, where=x > 0)
    np.max(x), x.min((0, 1)), np.amax(i, 1), np.amin(b, 0), n.max(1), e.max(0, initial=1), e.max(1)
    x.max(-1, where=b, initial=-9), np.ptp(x, 1), np.count_nonzero(i, 1), np.count_nonzero(n)
    np.all(b), b.any(0), np.any(i, 1, keepdims=True), e.all(), np.all(x > 0, 2, where=b)
    np.argmax(x), x.argmin(1), i.argmax(1, keepdims=True),
        n.argmax(1), b.argmin(0), x.argmax(keepdims=True)
    np.nansum(n, 1), np.nanprod(n), np.nanmax(n, 1),
        np.nanmin(n, axis=0, keepdims=True), np.nanmax(i)
    np.nanargmax(n, 0), np.nanargmin(n), np.nancumsum(n, 1), np.nancumprod(n)
    np.cumsum(x), x.cumsum(1), i.cumsum(1), b.cumsum(0),
        np.cumprod(v), u.cumprod(dtype=float), e.cumsum(0)
    np.cumulative_sum(x, axis=-1, include_initial=True), np.cumulative_prod(v, include_initial=True)
    x.sum(0, None, None, True), np.std(x, 1, None, None, 1), np.max(i, 0, u.astype("i1"))
    np.add.reduce(x), np.maximum.reduce(x, None),
        np.logical_xor.reduce(b), np.bitwise_and.reduce(i, 1)
    np.subtract.reduce(x, 1), np.logaddexp.reduce(x, (0, 2)),
        np.hypot.reduce(x, 2, where=b), np.fmax.reduce(n)
    np.maximum.accumulate(v), np.logical_or.accumulate(b, 1), np.subtract.accumulate(x, 1)
    np.multiply.outer(v, i), np.less.outer(u, [1, 4]), np.add.reduceat(v, [0, 4, 2, 7])
    np.apply_along_axis(lambda row: row[:2] * row.sum(), 1, x), np.apply_along_axis(np.max, 0, i)
    """,
    **ARRAYS,
)

test_statistics = agrees_with_numpy(
    """
    np.mean(x), x.mean((0, 2), keepdims=True), i.mean(1), b.mean(), h.mean(), z.mean(0), e.mean(0)
    x.mean(2, where=b), i.mean(dtype=np.float32)
    np.var(x), x.var(1, ddof=1), z.var(), i.std(0), np.std(v, correction=1), x.std(2, where=b)
    np.nanvar(n, 1, ddof=3), np.nanstd(n, 0, correction=2, keepdims=True), np.nanvar(u, ddof=9)
    np.var(z, dtype=float), z.std(0, np.complex128), np.var(v, dtype=int), h.var(), b.var(0, "f4")
    np.nanmean(n, 1), np.nanvar(n, 0), np.nanstd(n, ddof=1), np.nanmean(i)
    np.average(x), np.average(i, 1, w), np.average(v, weights=w, returned=True), np.average(i, 0)
    np.median(v), np.median(x, 1), np.median(i, (0, 1), keepdims=True),
        np.median(n, 1), np.nanmedian(n, 1)
    np.median(e, 0), np.median(np.append(v[0], np.float32(np.inf)))
    np.quantile(v, 0.3), np.quantile(x, [0, 0.25, 1], 2), np.percentile(i, 40, 1, keepdims=True)
    np.quantile(x, q, (0, 1)), np.nanquantile(n, [0.2, 0.9], 1), np.nanpercentile(n, 75)
    [np.quantile(i, 0.3, 1, method=method) for method in ("lower", "higher", "nearest", "midpoint")]
    [np.quantile(a, np.arange(11) / 10, -1, method=method) for method in ("inverted_cdf",
        "averaged_inverted_cdf", "closest_observation") for a in (i, v, v[:1])]
    [np.nanquantile(n, [0, 0.1, 0.5, 0.8, 1], 1, method=method) for method in ("hazen", "weibull",
        "interpolated_inverted_cdf", "median_unbiased", "normal_unbiased")]
    f = np.arange(len(v)) % 3; np.cov(v, w, fweights=f), np.cov(v, aweights=abs(w)),
        np.cov(v, w, ddof=2, fweights=f, aweights=abs(w))
    np.histogram2d(v, w, 3), np.histogram2d(v, w, (2, 4), [[-1, 1], [-1, 0.5]], weights=v),
        np.histogram2d(v, w, [-1.0, 0, 0.5, 2], density=True)
    np.piecewise(v, [v < 0, v > 1], [np.negative, 7, np.sqrt]), np.piecewise(i, [i > 0], [2.5])
    np.cov(v), np.cov(v, w), np.cov(i, rowvar=False, bias=True), np.cov(z, ddof=0), np.corrcoef(i)
    np.bincount(u, minlength=7), np.bincount(u, w, 6), np.bincount([1, 1, 4], v[:3])
    np.histogram(long), np.histogram(v, 4, (-1, 1), weights=w),
        np.histogram(i, [-3, 0, 1, 8], density=True)
    """,
    **ARRAYS,
)

test_sorting_and_searching = agrees_with_numpy(
    """
    np.sort(x), np.sort(x, 0), np.sort(i, None), np.sort(n), np.sort(z), np.sort(b, kind="stable")
    np.argsort(v), i.argsort(1, kind="stable"), np.argsort(n, None, stable=True), np.lexsort((v, u))
    np.partition(v, 3)[3], np.argpartition(v, 3)[3], np.lexsort(i)
    np.searchsorted(np.sort(v), x), np.sort(u).searchsorted(u, "right"), np.searchsorted([0, 1], q)
    [np.searchsorted(np.sort(long), y, side) for side in ("left", "right") for y in (long, n)]
    np.searchsorted(v, w, sorter=np.argsort(v)), np.searchsorted(e[:, 0], v)
    np.digitize(v, [-1, 0, 1]), np.digitize(u, [4, 2, 1], right=True), np.digitize(u, np.sort(w))
    np.isin(i, u), np.isin(u, [1, 2], invert=True), np.isin(np.arange(-12, 12), i)
    """,
    **ARRAYS,
)

test_statistics_of_huge_missing_and_no_values = agrees_with_numpy(
    """
    np.median(huge), np.nanmedian(huge)
    np.nanmax(missing, initial=None), np.nanmin(missing, initial=3)
    np.histogram(missing[:0], 3)
    """,
    huge=np.array([60000, 61024, 62016, 63008], np.float16),
    missing=np.full(2, np.nan),
)

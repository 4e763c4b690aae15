"""Products, signals, linear algebra and Fourier transforms."""

import numpy as np
from traced_cases import agrees_with_numpy, sample

SQUARES = sample("f8", 2, 4, 4)
ARRAYS = {
    "x": sample("f4", 2, 3, 4),
    "m": sample("f4", 4, 3),
    "v": sample("f4", 4),
    "w": sample("f4", 9),
    "i": sample("i4", 3, 3, low=-9, high=9),
    "z": sample("c16", 4, 4),
    "a": SQUARES,
    "p": SQUARES @ SQUARES.mT + np.eye(4),
    "t": sample("f8", 5, 3),
}

test_products = agrees_with_numpy(
    """
    m.T @ m, m.T @ v, v @ m, v @ v, x @ m, x @ v, v @ x.mT, m @ x, x[:, None] @ x.mT, np.eye(4) @ m
    i @ i, (i > 0) @ (i < 0), z @ m, m[:, :0] @ m[:0], np.linalg.matmul(m, i)
    np.dot(x, x.mT), v.dot(m), np.dot(2, i), np.inner(x, m.T), np.vdot(z, z), np.outer(v, i)
    np.tensordot(x, m.T), np.tensordot(x, m, ([2, 1], [0, 1])), np.linalg.tensordot(v, v, axes=0)
    np.vecdot(z, v), np.linalg.vecdot(m, m, axis=0), np.matvec(x, v), np.vecmat(z[0], a)
    np.kron(i, v), np.cross(m, i[0]), np.linalg.cross(m.T, m.T[::-1], axis=0), np.linalg.outer(v, w)
    np.trace(i), x.trace(1, 1, 2), np.linalg.trace(a, offset=-1),
        np.linalg.multi_dot([a[0], z, a[1], v])
    np.einsum("ij,jk", m, i), np.einsum("bij,jk->bki", x, m), np.einsum("i,j->ji", v, w)
    np.einsum("ii", i), np.einsum("bii->ib", a), np.einsum("ijk->", x), np.einsum("ba", m)
    np.einsum("...j,j...->...", x, m), np.einsum("b...,b...", x, x), np.einsum("ij,ij->i", m, m[:1])
    np.einsum("bij,jk,kl,b->il", x, m, m[1:], v[:2], optimize=True), np.einsum(",i", 2.0, v)
    np.einsum(m, [0, 1], i, [1, 2], [2, 0]), np.einsum(x, [..., 0], v, [0]), np.einsum("ij->", i)
    """,
    **ARRAYS,
)

test_signals = agrees_with_numpy(
    """
    np.diff(w), np.diff(x, 2, 1), np.diff(i > 0), np.diff(m, axis=0, prepend=v[0], append=m[:2])
    np.ediff1d(i, to_begin=0), np.unwrap(w * 5), np.polyval(v, x), np.polyval([1, 0, 2], i)
    np.gradient(w), np.gradient(x, 0.5),
        np.gradient(t, np.cumsum(abs(t[:, 0])), axis=0)
    np.gradient(i)
    np.gradient(t, edge_order=2), np.gradient(a, [0, 1, 3, 7], axis=1, edge_order=2)
    np.polyfit(t[:, 0], t[:, 1], 2), np.polyfit(np.arange(5), t, 1)
    np.polyfit(t[:4, 0], z, 1), np.polyfit(t[:, 0], t[:, 1:], 2, w=t[:, 2])
    np.trapezoid(w), np.trapezoid(x, v), np.trapezoid(m, m * 2, axis=0), np.trapezoid(i, dx=0.5)
    [np.convolve(*pair, mode) for mode in ("full", "same", "valid") for pair in ((w, v), (v, w))]
    [np.correlate(*pair, mode) for mode in ("full", "same", "valid") for pair in ((w, v), (v, w))]
    np.correlate(z[0], w), np.correlate(w, z[0], "same")
    np.convolve(i[0], [1, 2]), np.convolve(w, np.ones(3) / 3, "same")
    np.interp(x, np.sort(w), w), np.interp(w, [-1, 0, 1], i[0], -7, 7), np.interp(i, [0, 1], [2, 3])
    np.interp(w * 3, v, v * v, period=2.5), np.interp(w, [0.5], [2])
    """,
    **ARRAYS,
)

# Factors are unique only up to signs, so those are compared by magnitude or multiplied out.
test_linalg = agrees_with_numpy(
    """
    np.linalg.cholesky(p), np.linalg.cholesky(p[0], upper=True), np.linalg.diagonal(a, offset=1)
    np.linalg.solve(a, v), np.linalg.solve(p[0], x.mT), np.linalg.inv(a), np.linalg.inv(z)
    np.linalg.det(a), np.linalg.det(i), np.linalg.slogdet(a), np.linalg.slogdet(z).sign
    w, q = np.linalg.eigh(p); w, abs(q), np.linalg.eigvalsh(a, "U")
    w, q = np.linalg.eig(z); np.sort(abs(w)), q * w @ np.linalg.inv(q),
        np.sort(abs(np.linalg.eigvals(a)))
    q, r = np.linalg.qr(t); q @ r, abs(r), abs(np.linalg.qr(t, "r")),
        np.linalg.qr(t, "complete").Q.shape
    u, s, vh = np.linalg.svd(t, False); u * s @ vh, s,
        np.linalg.svd(t).U.shape, np.linalg.svdvals(z)
    np.linalg.pinv(t), np.linalg.pinv(a, rtol=0.3), np.linalg.lstsq(t, w[:5].astype(float))
    np.linalg.matrix_rank(a), np.linalg.matrix_rank(t @ t.T), np.linalg.matrix_rank(t, tol=2)
    [np.linalg.matrix_power(a, n) for n in (0, 1, 5, -2)], np.linalg.matrix_power(i, 3)
    np.linalg.cond(a), np.linalg.cond(p, 1), np.linalg.matrix_transpose(x)
    np.linalg.norm(x), np.linalg.norm(z),
        np.linalg.norm(i, axis=1, keepdims=True), np.linalg.norm(t, 1)
    [np.linalg.vector_norm(x, axis=(0, 2), ord=n) for n in (0, 1, 2, 3, -1, np.inf, -np.inf)]
    [np.linalg.matrix_norm(a, ord=n) for n in ("fro", "nuc", 1, -1, 2, -2, np.inf, -np.inf)]
    np.linalg.norm(a, np.inf, (2, 0), True), np.linalg.matrix_norm(t, keepdims=True)
    np.linalg.norm(t, "f")
    """,
    **ARRAYS,
)

test_fft = agrees_with_numpy(
    """
    np.fft.fft(w), np.fft.fft(z, 7, 0), np.fft.ifft(z, 3, norm="ortho"),
        np.fft.fft(i, norm="forward")
    np.fft.rfft(w), np.fft.rfft(t, 8, 0), np.fft.irfft(z), np.fft.irfft(z, 9, 0, "forward")
    np.fft.hfft(z), np.fft.hfft(z, 5, norm="ortho"), np.fft.ihfft(t)
    np.fft.fft2(x), np.fft.ifft2(z, (3, 5)), np.fft.rfft2(a), np.fft.irfft2(z)
    np.fft.fftn(x), np.fft.ifftn(a, axes=(2, 0)), np.fft.rfftn(a, (3, 2), (0, 1)), np.fft.irfftn(a)
    y = a.reshape(2, 2, 2, 4); np.fft.rfftn(y), np.fft.irfftn(y)
    np.fft.fftn(x, axes=()), np.fft.ifftn(z[0, 0])
    np.fft.fftshift(x), np.fft.fftshift(t, 0), np.fft.ifftshift(t), np.fft.ifftshift(x, (1, 2))
    """,
    **ARRAYS,
)

test_singular_matrices_and_missing_samples = agrees_with_numpy(
    """
    x, _, rank, _ = np.linalg.lstsq(flat, knots, rcond=-1); x, rank
    np.linalg.cond(flat * 0), np.linalg.cond(np.ones_like(flat[:2]), 1)
    np.gradient(gaps), np.gradient(gaps, 0.5)
    np.interp(knots, knots, gaps[:3]), np.interp(knots, knots, gaps[3:])
    np.interp(gaps, [1.5], [7], -1, 1), np.interp(gaps, [0, 3, 5], [np.inf, np.inf, 1])
    """,
    flat=np.array([[1.0, 0], [2, 0], [3, 0]]),
    knots=np.array([1.0, 2, 4]),
    gaps=np.array([1, np.nan, 2, 9, np.inf, 4]),
)

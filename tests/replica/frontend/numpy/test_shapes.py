"""Making, reshaping, joining and padding arrays."""

from traced_cases import agrees_with_numpy, sample

ARRAYS = {
    "x": sample("f4", 2, 3, 4),
    "m": sample("f4", 3, 4),
    "v": sample("f4", 7),
    "i": sample("i4", 3, 4, low=-9, high=9),
    "s": sample("f4"),
    "k": sample("i8", low=2, high=3),
    "e": sample("f4", 0, 4),
}

test_creation = agrees_with_numpy(
    """
    np.zeros_like(x), np.ones_like(i, float), np.full_like(m, s), np.full_like(i, 2.5, shape=(2,))
    np.empty_like(x).shape, np.empty(3, like=x).shape, np.zeros(3, like=x), np.ones(2, int, like=x)
    np.arange(4, like=x), np.eye(2, 3, like=x), np.identity(2, like=x), np.tri(3, like=x)
    np.full((2, 3), s, like=x), np.array([s, s], like=x), np.asarray(m, float, like=x)
    replica.asarray([[s, 1], [v[0], k]]), replica.asarray([m, i], np.float32)
    np.linspace(s, 5, 7), np.linspace(0, v, 3, endpoint=False, axis=1), np.linspace(s, k, 1)
    np.linspace(0, k, 5, retstep=True), np.linspace(-k, k, 4, dtype=int), np.logspace(0, k, 3)
    np.linspace(s, 5, 1, retstep=True), np.linspace(s, 5, 1, False, True)
    np.logspace(0, k, 3, dtype="f4"), np.geomspace(k, 9, 3, dtype="f4"), np.zeros_like(m, order="C")
    np.meshgrid(v, i[0]), np.meshgrid(v, m[0], m[:, 0], indexing="ij"),
        np.meshgrid(v, v, sparse=True)
    np.geomspace(k, 1000, 4), x * np.broadcast_to(np.float32([1, 2, 3, 4]), (3, 4))
    a, b = np.meshgrid(v, v, sparse=True); a[:] = 0; v
    np.tril(x), np.triu(m, 1), np.tril(i > 0, -1), np.triu(v)
    np.diagonal(x), x.diagonal(1, 2, 1), m.diagonal(-1),
        m.diagonal(9), m.T.diagonal(1), e.diagonal()
    np.diag(v), np.diag(v, -2), np.diag(m, 1), np.diagflat(i[:2, :2], 1), np.vander(v, 3)
    """,
    **ARRAYS,
)

test_shapes = agrees_with_numpy(
    """
    np.shape(x), np.ndim(x), np.size(x), np.size(x, 1)
    x.reshape(6, -1), np.reshape(x, (4, 6), order="F"), s.reshape(1, 1), e.reshape(2, 0, 2)
    x.ravel(), np.ravel(x, "F"), m.T.flatten(), x.T, x.mT, x.transpose(1, 0, 2), x.transpose()
    np.permute_dims(x, (2, 0, 1)), np.matrix_transpose(x), np.swapaxes(x, 0, -1), s.T
    np.moveaxis(x, 0, -1), np.moveaxis(x, (0, 1), (2, 0))
    np.expand_dims(m, (0, -1)), np.squeeze(x[:1, :, :1]), x[:1, :1].squeeze(1)
    np.atleast_1d(s), np.atleast_2d(s, v), np.atleast_3d(s, v, m, x)
    np.broadcast_to(m[:, :1], (2, 3, 5)), np.broadcast_arrays(x, m[0], 1.5), np.broadcast_to(s, 0)
    np.flip(x), np.flip(x, (0, 2)), np.fliplr(m), np.flipud(m), np.rot90(m), np.rot90(x, -1, (2, 1))
    """,
    **ARRAYS,
)

test_joining = agrees_with_numpy(
    """
    np.concatenate([m, i, e]), np.concat((x, x), axis=-1), np.concatenate([x, v], axis=None)
    np.concatenate(x), np.concatenate([i, i], dtype=np.float32), np.concatenate([v, [1, 2]])
    np.stack([m, i], -1), np.stack([s, s]), np.vstack([m, m[0]]),
        np.hstack([s, v]), np.hstack([m, m])
    np.dstack([m, m]), np.column_stack([m[:, 0], m]), np.block([[m, m], [v[:4], m[0]]])
    np.append(m, s), np.append(m, m, 1), np.delete(m, 1, 0), np.delete(v, [0, -1]), np.delete(m, 2)
    np.insert(v, 2, s), np.insert(m, 1, v[:3], 1), np.insert(v, [0, 7, 3], [1, 2, 3])
    np.insert(v, [], []), np.insert(m, [], 1, 1), np.insert(v, np.arange(7) > 4, s)
    np.split(x, 2, -1), np.split(v, [1, 1, 5, 9]), np.array_split(v, 3), np.unstack(x, axis=1)
    np.vsplit(m, 3), np.hsplit(m, 2), np.hsplit(v, [2]), np.dsplit(x, 2)
    np.tile(v, 2), np.tile(m, (2, 1, 3)), np.tile(x, (0, 2)), np.resize(v, (3, 5))
    np.repeat(m, 2), x.repeat(3, 1), np.repeat(m, [2, 0, 1], axis=0), np.repeat(s, 2)
    np.roll(m, 5), np.roll(x, (1, -2), (0, 2)), np.roll(x, 1, (1, 2)),
        np.roll(v, 0), np.roll(e, 1, 0)
    np.roll(v, k), np.roll(x, -k * 4, 1)
    np.pad(m, 1), np.pad(v, (0, 2), constant_values=s),
        np.pad(i, ((1, 0), (2, 3)), constant_values=7)
    np.pad(m, 1, constant_values=((1, 2), (3, 4))), np.pad(v, 2, "empty")[2:-2]
    [np.pad(m, ((2, 0), (1, 3)), mode) for mode in ("edge", "reflect", "symmetric", "wrap")]
    np.pad(m, {-1: (1, 2)}), np.pad(m, (2, 1), "mean", stat_length=(2, 50)),
        np.pad(i, 1, "maximum", stat_length=2)
    [np.pad(a, (3, 2), "linear_ramp", end_values=(5, -1)) for a in (m, i, v)],
        np.pad(v, (0, 2), "linear_ramp")
    [np.pad(m, (1, 2), mode, reflect_type="odd") for mode in ("reflect", "symmetric")]
    [np.pad(m, (7, 5), mode) for mode in ("edge", "reflect", "symmetric", "wrap")]
    [np.pad(a, (1, 2), mode) for mode in ("maximum", "minimum", "mean", "median") for a in (m, i)]
    np.lib.stride_tricks.sliding_window_view(x, (2, 3), (1, 2))
    """,
    **ARRAYS,
)

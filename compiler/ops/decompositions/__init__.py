"""The differentiable functions of `numpy.linalg`, built on LAPACK's custom calls."""

"""The HLO passes, each from a computation to a computation, and the verifier of their results."""

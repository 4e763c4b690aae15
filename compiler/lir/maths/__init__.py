"""Arithmetic and elementary functions, emitted inline for scalars and vectors of any length."""

"""Arithmetic and elementary functions as inline code on scalars and vectors of any length."""

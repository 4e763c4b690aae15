"""Transformations from one function to another, such as differentiation."""

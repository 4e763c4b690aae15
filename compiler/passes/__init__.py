"""Rewrites from a computation as given to the form that code generation takes."""

"""Decides whether a function's compiled program still does what calling the function would."""

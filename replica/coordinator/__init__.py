"""The coordinator: orders runs, watches workers, and turns every failure into a named error.

`core` is a state machine with no clock, socket or thread, and `driver` runs it.
"""

"""The traced array, and the recording of what a Python function does with it."""

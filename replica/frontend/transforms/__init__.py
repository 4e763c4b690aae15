"""Functions of functions: `jit`, `pmap`, `grad`, and compiled loops and branches."""

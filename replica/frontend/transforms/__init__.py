"""Function transformations: `jit`, `pmap`, `grad`, and compiled loops and branches."""

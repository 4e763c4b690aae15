"""Code generation: loop IR for each kernel, and for the control function that calls them."""

"""Static checks of a traced step: diverging state, and padding that is counted."""

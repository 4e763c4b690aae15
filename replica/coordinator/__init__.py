"""Orders runs, watches workers, and turns every failure into one named answer."""

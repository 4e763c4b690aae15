"""The worker's side of a device: the thread that runs programs, and their bindings."""

"""Moves bytes between processes: messages, shared memory, queues and collectives."""

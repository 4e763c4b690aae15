"""The client's state for each device handle: its workers, memory, launch gate and queues."""

"""What the processes of one host share: heaps, queues and launch requests."""

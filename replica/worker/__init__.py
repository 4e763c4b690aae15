"""The worker: it holds one device, and runs what the coordinator sends it.

`core` handles the messages, for real and simulated devices alike. `native` is the real device, and
`process` the main loop of a worker process.
"""

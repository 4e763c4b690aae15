"""The client's internals. The public `Client`, in `replica.api`, wraps `core.ClientCore`.

Each part imports only those after it: replay, core, running, buffers, inspection, devices, session.
"""

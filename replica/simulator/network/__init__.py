"""The model of a network: what collectives send, and how long links take to carry it."""

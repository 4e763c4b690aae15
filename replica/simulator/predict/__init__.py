"""Predicts step times from one replica's measured compute and the network model."""

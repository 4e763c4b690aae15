"""The client's view of its devices, and its link to the coordinator."""

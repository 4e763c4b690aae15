"""The process that holds one device and runs what the coordinator sends it."""

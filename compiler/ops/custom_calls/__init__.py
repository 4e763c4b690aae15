"""Custom-call, and the targets that are built from other ops."""

"""`write_to`: outputs that go to a file as they come."""

"""Messages between processes: their wire format, sockets and keys."""

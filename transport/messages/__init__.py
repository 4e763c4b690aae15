"""Messages between processes: their codec, wire format, sockets and keys."""

"""What a process needs to load and call compiled code, without the compiler."""

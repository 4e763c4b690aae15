"""What a process needs to cache, load and call compiled code, without the compiler."""

"""What the front ends share: compiling, caching and calling programs, in process or on workers."""

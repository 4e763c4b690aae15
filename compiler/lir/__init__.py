"""The loop IR, a small language of loops and explicit vectors, and its compilation by LLVM."""

"""A small loop IR with explicit vectors, and its way through LLVM."""

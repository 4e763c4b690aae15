"""The work of the commands that take an HLO file. Unlike their parsers, it loads the compiler."""

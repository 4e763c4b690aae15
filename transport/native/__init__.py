"""The transport's machine code, written with the loop IR so that no step of a run enters Python."""

"""HLO text: reading it, printing it, and drawing it as a graph."""

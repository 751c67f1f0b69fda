"""Where time and memory go: capture, readers, the call tree, and its flame graph."""

"""Where time and memory go: capture, readers, the call tree, its ops, and their page."""

"""A network as a graph of primitive ops, and the passes that make it fast.

`op` is what every op must say of itself, and `ops` has them. `network` is the graph. `pack` copies
its weights for a device and a precision, and `fuse` merges its ops. For fp16, `scaling` keeps
each tensor in range, by the `magnitudes` that the weights foretell.
"""

"""From a host's module to a graph, if that is known to compute exactly the same.

Each family is one file, `kl` and `wan`, for both directions and both hosts. `lookup` finds it.
`layers` reads the layers that they share, `stock` checks that a module is unchanged, and `offload`
knows the hooks that move weights. `diffusers_vae` is what else the engine needs of diffusers.
This runs on every call, so it touches no weights.
"""

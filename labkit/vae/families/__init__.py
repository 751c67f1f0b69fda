"""From a host's module to a graph, if that is known to compute exactly the same.

Each family is one file for both directions and both hosts: `kl`, `wan`, `ltx`, `hunyuan`, `dc_ae`
and `taesd`. `lookup` finds it, and `host` is what it says of each host. `layers` reads the layers
that they share, `stock` checks that a module is unchanged, and `offload` knows the hooks that move
weights. `diffusers_vae` is what else the engine needs of diffusers. This runs on every call, so it
copies no weights.
"""

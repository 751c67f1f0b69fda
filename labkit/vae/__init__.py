"""The VAE engine, behind `labkit.Decoder` and `labkit.Encoder`.

A host's module goes through `families` to a `graph` of ops, which `plan` fits to a size and a
budget, and `run` executes. `runner` keeps that current with the module, or falls back to the host.
`files` reads checkpoints and latents.
"""

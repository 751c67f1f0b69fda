"""`labkit encode`. `run` lists the `jobs`, gives them to a `worker`, and writes the latents.

A worker reads `pixels` from an `image_file` or a `video_file`, and records a latent's `origin`.
"""

"""The decode inside other programs: diffusers pipelines and ComfyUI.

`cast` is the quicker `to(dtype)` that `accelerate` gives a VAE.
"""

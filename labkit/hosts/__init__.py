"""The decode inside other programs: diffusers pipelines and ComfyUI."""

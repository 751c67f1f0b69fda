"""Nodes for ComfyUI. `labkit comfyui` installs them."""

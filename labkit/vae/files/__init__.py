"""Reads users' files: VAE checkpoints, diffusers folders and saved latents."""

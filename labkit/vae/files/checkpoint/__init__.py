"""A diffusers VAE from a single file, whose shapes say what it is unless a config does.

`read` has `locate` find the VAE's tensors, and gives them to their family's file. That gives them
diffusers' names, and reads a class's settings from their `shapes`. `weights` fills the class.
"""

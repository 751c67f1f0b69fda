"""CUDA graphs: their `capture`, and when those of `images` and of `chunks` are replayed."""

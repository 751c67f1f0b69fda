"""CUDA graphs: their `capture`, and when they are replayed.

Those of `images` keep their working memory between calls. Those in a `lent` block keep none.
"""

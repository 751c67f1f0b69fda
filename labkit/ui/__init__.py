"""What a notebook shows. The files here are shared: HTML, cell output and the worker thread.

Use it through `labkit.Lab`, `%%labkit` and `labkit lab`.
"""

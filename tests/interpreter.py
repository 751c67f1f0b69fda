"""Triton's interpreter, without two chores that take most of its time and change no result."""

import dataclasses
import functools


@functools.cache
def quicken():
    from triton.runtime import interpreter

    # Outside debug mode it makes overflow checks, and drops their results.
    builder = interpreter.interpreter_builder
    if not builder.options.debug:
        builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    # It patches the language again for each call of a helper. Once in a launch is enough.
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(fn):
        if fn.__module__ not in patched:
            patched.add(fn.__module__)
            return patch(fn)

    def launch_afresh(*args, **kwargs):
        patched.clear()
        try:
            return launch(*args, **kwargs)
        finally:
            patched.clear()

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh

"""Halves the time that Triton's interpreter takes, by sparing it work that has no effect."""

from dataclasses import replace
from functools import cache

from triton.language import dtype
from triton.runtime import interpreter


def skip_idle_work():
    # Its overflow checks are computed always, but acted on only in debug mode.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)

    # It builds a table of every dtype for each look-up.
    numpy_dtype = interpreter._get_np_dtype
    of_scalar = cache(numpy_dtype)
    interpreter._get_np_dtype = lambda kind: of_scalar(kind.scalar) if type(kind.scalar) is dtype else numpy_dtype(kind)

    # It patches the language again at each call of a helper, though a patch lasts for the whole launch.
    patch_language, run_grid, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(function):
        if function.__module__ not in patched:
            patched[function.__module__] = patch_language(function)
        return patched[function.__module__]

    def run_afresh(*args, **kwargs):
        patched.clear()
        return run_grid(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, run_afresh

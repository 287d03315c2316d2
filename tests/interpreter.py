"""Makes Triton's interpreter several times as fast. Nearly all its time goes on working out the same types again."""

from dataclasses import replace
from functools import cache

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

INTEGERS = {"int32", "int64"}
NUMBERS = {*INTEGERS, "fp16", "fp32"}


def speed_up():
    # Its overflow checks are computed always, but acted on only in debug mode.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)

    # It builds a table of every dtype for each look-up.
    numpy_dtype = interpreter._get_np_dtype
    of_scalar = cache(numpy_dtype)
    interpreter._get_np_dtype = lambda kind: (of_scalar if type(kind.scalar) is tl.dtype else numpy_dtype)(kind.scalar)

    # It patches the language for each launch and each call of a helper. This process compiles nothing, so once will do.
    patch_language, patched, nothing_to_undo = interpreter._patch_lang, set(), interpreter._LangPatchScope()

    def patch_once(function):
        if function.__module__ not in patched:
            patch_language(function)
            patched.add(function.__module__)
        return nothing_to_undo

    interpreter._patch_lang = patch_once

    def quotient(a, b):
        return (a - np.fmod(a, b)) // b

    for name, function, dtypes in (
        ("add", np.add, NUMBERS),
        ("sub", np.subtract, NUMBERS),
        ("mul", np.multiply, NUMBERS),
        ("truediv", np.divide, NUMBERS),
        ("floordiv", quotient, INTEGERS),
        ("mod", np.fmod, INTEGERS),
        ("and", np.bitwise_and, {"int1"}),
        ("or", np.bitwise_or, {"int1"}),
    ):
        shortcut(tl.tensor, f"__{name}__", promoting(function), dtypes, takes_pointers=name == "add")
        shortcut(tl.tensor, f"__r{name}__", promoting(lambda a, b, function=function: function(b, a)), dtypes)
    for name in ("__lt__", "__le__", "__gt__", "__ge__", "__eq__", "__ne__"):
        shortcut(tl.tensor, name, lambda _, a, b, name=name: getattr(a, name)(b), INTEGERS)
    shortcut(tl.tensor, "__getitem__", lambda like, x, _: x.reshape(like.handle.data.shape), {*NUMBERS, "int1"})
    shortcut(tl.tensor, "to", lambda like, x, _: x.astype(like.handle.data.dtype), NUMBERS)
    shortcut(tl, "minimum", promoting(np.minimum), INTEGERS)
    shortcut(tl, "maximum", promoting(np.maximum), INTEGERS)
    shortcut(tl, "where", lambda like, mask, a, b: np.where(mask, *cast(like, a, b)), {*NUMBERS, "int1"})
    shortcut(tl, "arange", lambda like, *_: like.handle.data, NUMBERS, by_value=True)
    shortcut(tl.core, "full", lambda like, _, value, dtype: full(like, value), NUMBERS, by_value=True)
    shortcut(tl, "load", load, {*NUMBERS, "int1"}, takes_pointers=True)


def shortcut(owner, name, compute, dtypes, *, takes_pointers=False, by_value=False):
    """Triton does the first call for each set of operand types, with all its checks, and so gives the result's type.

    If `compute` has the same bits there, it does the later ones.
    """
    usual, results = getattr(owner, name), {}

    def call(*args, _semantic=None, **options):
        described = [describe(operand, by_value) for operand in (*args, *options.values())]
        kinds, values = zip(*described, strict=True)
        key, values, named = (*kinds, *options), values[: len(args)], zip(options, values[len(args) :], strict=True)
        if (like := results.get(key)) is not None:
            result = object.__new__(tl.tensor)
            vars(result).update(vars(like))
            result.handle = interpreter.TensorHandle(compute(like, *values, **dict(named)), like.handle.dtype)
            return result
        result = usual(*args, **options, _semantic=interpreter.interpreter_semantic)
        if key not in results:
            tensors = [each for each in (*args, *options.values()) if isinstance(each, tl.tensor)]
            suits = all(takes_pointers if each.dtype.is_ptr() else each.dtype.name in dtypes for each in tensors)
            suits = suits and type(result) is tl.tensor and (name == "load" or not options)
            suits = suits and (result.dtype.is_ptr() or result.dtype.name in {*NUMBERS, "int1"})
            agrees = suits and are_identical(compute(result, *values, **dict(named)), result.handle.data)
            results[key] = result if agrees else None
        return result

    setattr(owner, name, call)


def describe(operand, by_value):
    """All of an operand that Triton's types depend on, and its values."""
    if type(operand) is tl.tensor:
        return operand.type.name, operand.handle.data
    if type(operand) is tl.constexpr:
        operand = operand.value
    if not by_value and type(operand) in (int, float) and abs(operand) < 2**31:
        return type(operand), operand
    return repr(operand), operand


def cast(like, *operands):
    return (np.asarray(operand, like.handle.data.dtype) for operand in operands)


def promoting(function):
    def compute(like, a, b):
        if like.dtype.is_ptr():
            return a + max(like.dtype.element_ty.primitive_bitwidth // 8, 1) * np.atleast_1d(b).astype(np.uint64)
        return function(*cast(like, a, b))

    return compute


def full(like, value, dtype=None):
    return np.full(like.handle.data.shape, value, dtype or like.handle.data.dtype)


def load(like, pointer, mask=None, other=None, **hints):
    pointer, mask = full(like, pointer, np.uint64), full(like, True if mask is None else mask, bool)
    return interpreter._interpreter.load(pointer, mask, other := full(like, 0 if other is None else other), other.dtype)


def are_identical(ours, theirs):
    return (ours.dtype, ours.shape, ours.tobytes()) == (theirs.dtype, theirs.shape, theirs.tobytes())

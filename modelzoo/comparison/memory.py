"""Keeping a long prompt's attention scores and logits small."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

#: Of a longer prompt, only the stream between blocks is compared at every token.
LAST_TOKENS = 256
_QUERIES_AT_ONCE = 512


def sparing_memory(model: nn.Module, reference: nn.Module) -> ExitStack:
    """Within the block, both give logits for the `LAST_TOKENS` alone, and transformers attends in slices."""
    stack = wrapping_attention(reference, _attend_in_slices)
    for head in (getattr(each, "lm_head", None) for each in (model, reference)):
        if isinstance(head, nn.Module):
            stack.enter_context(head.register_forward_pre_hook(_last_tokens))
    return stack


def wrapping_attention(reference: nn.Module, wrapper: Callable[..., Any]) -> ExitStack:
    """Within the block, `wrapper` is called with transformers' eager attention and then its arguments."""
    stack = ExitStack()
    for source in {sys.modules[type(module).__module__] for module in reference.modules()}:
        if attend := vars(source).get("eager_attention_forward"):
            stack.enter_context(mock.patch.object(source, "eager_attention_forward", partial(wrapper, attend)))
    return stack


def _last_tokens(head: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return (args[0][..., -LAST_TOKENS:, :], *args[1:])


def _attend_in_slices(attend: Any, module: nn.Module, q: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`args` are the keys, the values and the mask. Any other tensor might have a row for each query."""
    is_plain = len(args) == 3 and isinstance(args[2], Tensor) and args[2].shape[-2] == q.shape[2]
    has_rows = any(isinstance(each, Tensor) and each.ndim > 2 for each in kwargs.values())
    if q.shape[2] <= _QUERIES_AT_ONCE or not is_plain or has_rows:
        return attend(module, q, *args, **kwargs)
    slices = zip(q.split(_QUERIES_AT_ONCE, 2), args[2].split(_QUERIES_AT_ONCE, -2), strict=True)
    return torch.cat([attend(module, rows, *args[:2], mask, **kwargs)[0] for rows, mask in slices], 1), None

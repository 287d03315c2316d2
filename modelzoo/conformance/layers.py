"""Checking one call of a layer, and its gradients."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from modelzoo.conformance.inputs import Inputs
from modelzoo.conformance.layer_cases import Call, Case
from modelzoo.conformance.measures import TOLERANCE, Finding, speed_up, worst_row_error
from modelzoo.layers import MultiPlatformOp
from modelzoo.platforms import use_platform


def check_layer(case: Case, device: torch.device, dtype: torch.dtype, timed: bool) -> Finding:
    return _check(lambda inputs: _forward(case.build(inputs)), device, dtype, timed)


def check_backward(case: Case, device: torch.device, dtype: torch.dtype, timed: bool) -> Finding:
    with torch.enable_grad():
        return _check(lambda inputs: _backward(case.build(inputs), inputs), device, dtype, timed)


#: A call, and the function that makes it and returns what is compared.
_Prepared = tuple[Call, Callable[[], list[Tensor]]]


def _check(prepare: Callable[[Inputs], _Prepared], device: torch.device, dtype: torch.dtype, timed: bool) -> Finding:
    inputs = Inputs(device, dtype)
    with use_platform("native"):
        call, run = prepare(inputs.on_cpu())
        truths = [*run(), *map(_marked, call.written)]
    call, run = prepare(inputs)
    given = {tensor: tensor.clone() for tensor in (*call.args, *call.layer.parameters()) if isinstance(tensor, Tensor)}
    # A second call may take a shortcut that the first prepared.
    errors = [worst_row_error([*run(), *map(_marked, call.written)], truths) for _ in range(2)]
    if not all(torch.equal(*pair) for pair in given.items()):
        raise RuntimeError("The layer changed its inputs or its weights.")
    error = float(torch.tensor(errors).max())
    return Finding(_implementation(call), error, TOLERANCE[dtype], speed_up(run, device) if timed else None)


def _forward(call: Call) -> _Prepared:
    return call, partial(_results, call)


def _backward(call: Call, inputs: Inputs) -> _Prepared:
    count = len(call.args) - call.constants
    args = [x.detach().requires_grad_() if _is_float(x) and index < count else x for index, x in enumerate(call.args)]
    call = call._replace(args=args)
    sources = [x for x in (*args, *call.layer.parameters()) if isinstance(x, Tensor) and x.requires_grad]
    incoming = [inputs.randn(*result.shape).to(result.dtype) for result in filter(_is_float, _results(call))]
    return call, lambda: list(torch.autograd.grad(list(filter(_is_float, _results(call))), sources, incoming))


def _results(call: Call) -> list[Tensor]:
    return [result for result in tree_leaves(call.layer(*call.args)) if result is not None]


def _is_float(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _marked(cache: Tensor) -> Tensor:
    """With 1 in the slots that were never written."""
    return cache.cpu().nan_to_num(1.0)


def _implementation(call: Call) -> str:
    if not isinstance(call.layer, MultiPlatformOp) or call.layer.delegates:
        return "the layers inside it"
    method, fallback = call.layer.choose(*call.args)
    return method if fallback is None else f"{method}: {fallback}"

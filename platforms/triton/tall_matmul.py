"""`matmul` for many rows, where arithmetic sets the pace: PyTorch's matrix product, or ours where it spares a pass."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from modelzoo.platforms.fused import Epilogue
from modelzoo.platforms.triton.activation import gated_activation
from modelzoo.platforms.triton.functions import finish
from modelzoo.platforms.triton.launch import await_inputs, ceil_div, launch
from modelzoo.platforms.triton.tiled_matmul import gated_matmul

_FINISH_TILE = 2048


@triton.jit
def _finish_kernel(
    values: tl.tensor,
    gate: tl.tensor,
    residual: tl.tensor,
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    places, live = row * WIDTH + columns, columns < WIDTH
    opening = None if gate is None else tl.load(gate + row)
    total = finish(tl.load(values + places, live).to(tl.float32), None, opening, ACTIVATION, SOFT_CAP)
    if residual is not None:
        total += tl.load(residual + places, live).to(tl.float32)
    tl.store(values + places, total, live)


def tall_matmul(x: Tensor, weight: Tensor, bias: Tensor | None, epilogue: Epilogue) -> Tensor:
    activation, gated, soft_cap, gate, residual, consumes_residual, _ = epilogue
    if gated:
        assert activation is not None
        values = None if bias is not None else gated_matmul(x, weight, activation)
        values = gated_activation(F.linear(x, weight, bias), activation) if values is None else values
        activation = None
    elif residual is not None and bias is None and epilogue.only_adds:
        return residual.addmm_(x, weight.T) if consumes_residual else torch.addmm(residual, x, weight.T)
    else:
        values = F.linear(x, weight, bias)
    if not activation is soft_cap is gate is residual is None:
        rows, width = values.shape
        launch(
            _finish_kernel, (rows, ceil_div(width, _FINISH_TILE)),
            values, gate, None if residual is None else residual.contiguous(),
            WIDTH=width, ACTIVATION=activation, SOFT_CAP=soft_cap, TILE=_FINISH_TILE,
        )  # fmt: skip
    return values

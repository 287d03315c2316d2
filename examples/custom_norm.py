"""A norm with an extra parameter, and its own method for one platform."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import modelzoo
from modelzoo.layers import RMSNorm, kernel
from modelzoo.platforms import use_platform


class GatedNorm(RMSNorm):
    def __init__(self, hidden_size: int, **options) -> None:
        super().__init__(hidden_size, **options)
        self.gate = nn.Parameter(torch.zeros(hidden_size))  # 2 * sigmoid(0) is 1, so a checkpoint starts unchanged.

    def forward_native(self, x: Tensor) -> Tensor:
        """The specification. It runs on every platform that this class has no method for."""
        return super().forward_native(x) * 2 * self.gate.sigmoid()

    @kernel(backward=True)  # PyTorch's operators bring their own backward.
    def forward_cpu(self, x: Tensor) -> Tensor:
        """The gate folded into the weight, which spares a pass over `x`."""
        return F.rms_norm(x, (self.hidden_size,), self.weight * 2 * self.gate.sigmoid(), self.variance_epsilon)


if __name__ == "__main__":
    config = {"model_type": "llama", "vocab_size": 256, "hidden_size": 64, "intermediate_size": 96}
    config |= {"num_hidden_layers": 2, "num_attention_heads": 4}
    model = modelzoo.from_config(config, device="cpu", parts={"norm": GatedNorm})
    nn.init.normal_(model.model.norm.gate)
    print(modelzoo.explain(model))

    ids = torch.tensor([[1, 2, 3]])
    with use_platform("native"):
        expected = model(ids).logits
    torch.testing.assert_close(model(ids).logits, expected)
    print("forward_cpu agrees with forward_native")

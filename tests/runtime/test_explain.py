import torch

import modelzoo
from modelzoo.layers import RMSNorm, TokenAttention
from modelzoo.platforms import current_platform, use_platform
from tests.models.loading.test_parts import GatedNorm
from tests.support import DEVICE, TINY, ids_tensor, randn


def choices(explanation):
    return {choice.name: choice for choice in explanation.layers}


def test_a_stock_model_has_no_fallback(model, triton_platform):
    explanation = modelzoo.explain(model)
    kernels = {choice.layer for choice in explanation.layers if choice.method == current_platform().methods[0]}
    assert kernels >= {"RMSNorm", "RotaryEmbedding", "Attention", "CacheWrite", "SiluAndMul"}
    assert not explanation.fallbacks
    assert "model.layers.*.input_layernorm (2)" in str(explanation)
    assert "Fallbacks: none" in str(explanation)
    assert not any(module._forward_pre_hooks for module in model.modules())


def test_it_says_why_a_kernel_does_not_run(tiny, model, triton_platform):
    custom = choices(modelzoo.explain(modelzoo.from_pretrained(tiny, parts={"model.norm": GatedNorm})))["model.norm"]
    assert (custom.method, custom.is_fallback) == ("forward_native", False)
    assert "overrides the inherited kernel" in custom.reason

    staged = modelzoo.from_pretrained(tiny, parts={"attention": TokenAttention})
    assert "fallback: a gradient is needed" in str(modelzoo.explain(staged, ids_tensor([1, 2])))
    with use_platform("native"):
        assert choices(modelzoo.explain(model))["model.norm"].reason == "the reference path is forced"
    assert "fallback: the Triton kernels do not take torch.float64" in str(modelzoo.explain(model.double()))


@torch.no_grad()
def test_a_lone_layer_and_a_meta_model(triton_platform):
    norm = RMSNorm(4).to(DEVICE)
    methods = {modelzoo.explain(norm, *args).layers[0].method for args in ((), (randn(4),))}
    assert methods == {current_platform().methods[0]}
    assert "on meta" in str(modelzoo.explain(modelzoo.from_config(TINY, device="meta")))

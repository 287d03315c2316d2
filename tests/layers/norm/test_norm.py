import pytest
import torch
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm as ReferenceGemmaNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from modelzoo.layers import Embedding, Gemma3RMSNorm, GemmaRMSNorm, LayerNorm, RMSNorm
from tests.support import DEVICE, native, noisy, randn


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (RMSNorm(64, cast_x_before_out_mul=True), LlamaRMSNorm(64)),
        (GemmaRMSNorm(64), ReferenceGemmaNorm(64)),
        (Gemma3RMSNorm(64), ReferenceGemmaNorm(64)),
    ],
    ids=["llama", "gemma", "gemma3"],
)
def test_same_bits_as_transformers(ours, theirs, dtype):
    ours.to(dtype).load_state_dict(noisy(theirs).to(dtype).state_dict())
    x = torch.randn(9, 64).to(dtype)
    assert torch.equal(ours(x), theirs(x))


def test_gemma_embedding_scale_is_rounded_to_the_weights_dtype():
    embedding = Embedding(3, 512, scale=3072**0.5).bfloat16()
    assert torch.equal(embedding(torch.arange(3)), embedding.weight * 55.5)


def test_variance_over_leading_features():
    torch.testing.assert_close(RMSNorm(3, 0.0, 2)(torch.tensor([2.0, -2.0, 8.0])), torch.tensor([1.0, -1.0, 4.0]))


@pytest.mark.parametrize(
    ("options", "dtypes"),
    [
        ({}, (torch.bfloat16, torch.bfloat16)),
        ({"cast_x_before_out_mul": True, "weight_dtype": torch.float32}, (torch.bfloat16, torch.bfloat16)),
        ({"fp32_residual": True}, (torch.bfloat16, torch.float32)),
        ({"override_orig_dtype": torch.float16}, (torch.float16, torch.float16)),
    ],
    ids=str,
)
@pytest.mark.parametrize("rows", [0, 2])
def test_output_dtypes(options, dtypes, rows):
    x = torch.ones(rows, 4, dtype=torch.bfloat16)
    assert tuple(output.dtype for output in RMSNorm(4, **options)(x, x)) == dtypes


def test_layer_norm_computes_in_its_dtype_and_holds_only_what_it_uses():
    norm, x = noisy(LayerNorm(8)), torch.randn(3, 8).bfloat16()
    assert torch.equal(norm(x), torch.layer_norm(x.float(), (8,), norm.weight, norm.bias, 1e-6).bfloat16())
    assert list(LayerNorm(8, bias=False).state_dict()) == ["weight"]
    assert not LayerNorm(8, elementwise_affine=False).state_dict()
    assert not RMSNorm(8, has_weight=False).state_dict()


@pytest.mark.parametrize("cls", [RMSNorm, GemmaRMSNorm])
@pytest.mark.parametrize("call", [native, lambda layer, *args: layer(*args)], ids=["native", "kernel"])
def test_bad_inputs(cls, call, triton_platform):
    norm, x = cls(8).to(DEVICE), randn(2, 8)
    for arguments, message in (
        ((x[:, :7],), "width 8"),
        ((x, None, x), "needs a residual"),
        ((x, x[:1]), "residual has"),
    ):
        with pytest.raises(ValueError, match=message):
            call(norm, *arguments)


@pytest.mark.parametrize("cls", [Gemma3RMSNorm, LayerNorm])
@torch.no_grad()
def test_a_norm_without_a_residual_refuses_one(cls, triton_platform):
    with pytest.raises(TypeError):
        cls(8).to(DEVICE)(randn(2, 8), randn(2, 8))


@pytest.mark.parametrize("cls", [RMSNorm, GemmaRMSNorm, Gemma3RMSNorm, LayerNorm])
def test_resetting_gives_a_new_layers_weights(cls):
    (norm := noisy(cls(8))).reset_parameters()
    torch.testing.assert_close(norm.state_dict(), cls(8).state_dict())


@torch.no_grad()
def test_a_weight_per_head_is_not_given_to_the_kernel(triton_platform):
    norm, x = RMSNorm(8), randn(5, 3, 8)
    norm.weight = torch.nn.Parameter(randn(3, 8))
    torch.testing.assert_close(norm(x), torch.rms_norm(x, (8,), eps=1e-6) * norm.weight)


def test_allreduce_fusion_on_one_rank_is_forward():
    norm, x = noisy(RMSNorm(8)), torch.randn(2, 8)
    torch.testing.assert_close(norm.forward_with_allreduce_fusion(x, x), norm(x, x))
    torch.testing.assert_close(norm.forward_with_allreduce_fusion(x), norm(x))

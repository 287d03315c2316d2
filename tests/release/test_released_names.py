"""What the manual and the examples of release 0.1.0 import or name."""

import inspect
from pkgutil import resolve_name

import pytest

import modelzoo

RELEASED = {
    "modelzoo": "Engine Engine.from_pretrained compare explain from_config from_pretrained register_family",
    "modelzoo.evaluation": "ModelzooLM",
    "modelzoo.layers": """
        Attention ColumnParallelLinear Embedding Experts FallbackError GatedMLP GeluAndMul Gemma3RMSNorm GemmaRMSNorm
        LayerNorm Linear LogitsProcessor MLP MoE MultiPlatformOp Packing PagedKVCache ParallelExperts RMSNorm
        RaggedBatch RotaryEmbedding RowParallelLinear SiluAndMul SlotTable TokenAttention TopKRouter
        VocabParallelEmbedding kernel""",
    "modelzoo.models": "CausalLM Decoder DecoderBlock LlamaBlock LlamaConfig LlamaForCausalLM Naming SelfAttention",
    "modelzoo.platforms": "LayerKernel Platform batch_invariant strict use_platform",
    "modelzoo.platforms.builtin": "CpuPlatform",
    "modelzoo.platforms.cpu.launch": "logger",
    "modelzoo.platforms.fused": "FusedKernels",
    "modelzoo.runtime": "PromptError",
}


@pytest.mark.parametrize("module", RELEASED)
def test_every_name_imports(module):
    if module == "modelzoo.evaluation":
        pytest.importorskip("lm_eval")
    assert all(resolve_name(f"{module}:{name}") is not None for name in RELEASED[module].split())


@pytest.mark.parametrize("name", ["RMSNorm", "GemmaRMSNorm"])
@pytest.mark.parametrize("platform", ["native", "cuda", "hip", "xpu", "npu", "cpu"])
def test_a_subclass_can_call_each_method_by_keyword(name, platform):
    method = getattr(getattr(modelzoo.layers, name)(4), f"forward_{platform}")
    assert list(inspect.signature(method).parameters)[:3] == ["x", "residual", "post_residual_addition"]

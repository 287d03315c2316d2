"""Every family against transformers in fp32 with eager attention."""

import json

import pytest
import torch
import transformers

import modelzoo
from benchmarks.shapes import SHAPES
from modelzoo import Engine
from modelzoo.layers import MoE, Swappable
from modelzoo.platforms import strict
from tests.families import MOE_FAMILIES, fields_of, save_family
from tests.support import (
    DEVICE,
    ON_GPU,
    assert_error_rule,
    assert_follows,
    ids_tensor,
    noisy,
    random_prompts,
    reference,
    token_logprobs,
)


@torch.no_grad()
def assert_same_logits(ours, theirs):
    ids = ids_tensor(*random_prompts(20, 20))
    torch.testing.assert_close(ours(ids).logits, theirs(ids).logits, atol=1e-4, rtol=0)


def test_logits_and_hidden_states(checkpoint):
    ours, theirs, ids = modelzoo.from_pretrained(checkpoint), reference(checkpoint), ids_tensor(*random_prompts(9, 9))
    assert_same_logits(ours, theirs)
    mask = ids_tensor([0] * 3 + [1] * 6, [1] * 7 + [0] * 2)
    arguments = {
        "inputs_embeds": theirs.get_input_embeddings()(ids),
        "attention_mask": mask,
        "output_hidden_states": True,
    }
    actual, expected = (torch.stack(model(**arguments).hidden_states)[:, mask.bool()] for model in (ours, theirs))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_generation_past_the_window_and_scoring(checkpoint):
    engine, theirs = Engine.from_pretrained(checkpoint, max_batch_tokens=7, block_size=3), reference(checkpoint)
    prompts = random_prompts(1, 19, 6)
    assert_follows(theirs, prompts, engine.generate(prompts, max_new_tokens=14))
    for prompt, score in zip(prompts, engine.score(prompts), strict=True):
        assert score.logprobs == pytest.approx(token_logprobs(theirs, prompt), abs=1e-4)


def test_through_the_triton_kernels_with_no_fallback(checkpoint, kernels):
    model, prompts = modelzoo.from_pretrained(checkpoint), random_prompts(6)
    assert_follows(reference(checkpoint), prompts, Engine(model).generate(prompts, max_new_tokens=3))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_error_at_16_bits(checkpoint, family, dtype):
    if family in MOE_FAMILIES and not ON_GPU and (dtype == torch.float16) != (family == "mixtral"):
        pytest.skip("on a CPU these take long, so each runs in one of the two dtypes")
    # A rounding that flips a router's choice dwarfs all others: of 10,000 tokens, one may hold half the squared error.
    lengths = [*range(1, 49)] * 8 if family in MOE_FAMILIES else range(1, 49, 1 if ON_GPU else 4)
    with strict(ON_GPU), torch.no_grad():
        assert_error_rule(checkpoint, dtype, reference(checkpoint), random_prompts(*lengths), 200)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("mistral", {"sliding_window": None}),
        ("mistral", {"layer_types": ["full_attention", "sliding_attention"]}),
        ("qwen2", {"use_sliding_window": False}),
        ("qwen2_moe", {"norm_topk_prob": True, "qkv_bias": False, "hidden_act": "gelu"}),
        ("qwen3_moe", {"norm_topk_prob": False, "attention_bias": True, "decoder_sparse_step": 2}),
        ("gemma", {"attention_bias": True, "tie_word_embeddings": False}),
        ("gemma2", {"hidden_activation": "gelu", "hidden_act": "silu", "attn_logit_softcapping": None}),
        ("gemma3_text", {"rope_local_base_freq": 30.0, "rope_theta": 500.0}),
        ("gpt2", {"scale_attn_weights": False, "activation_function": "gelu", "tie_word_embeddings": False}),
        ("gpt2", {"reorder_and_upcast_attn": True, "n_inner": None}),
    ],
    ids=str,
)
def test_other_settings(family, changes, tmp_path):
    save_family(tmp_path, family, **changes)
    if "layer_types" in changes:
        (tmp_path / "config.json").write_text(json.dumps(fields_of(family, **changes)))
    assert_same_logits(modelzoo.from_pretrained(tmp_path), reference(tmp_path))


@pytest.mark.parametrize("family", MOE_FAMILIES)
def test_stacked_experts_load_like_separate_ones(family, checkpoint_of, tmp_path):
    stacked = save_family(tmp_path, family, {"save_original_format": False})
    assert_same_logits(modelzoo.from_pretrained(stacked), reference(checkpoint_of(family)))


@pytest.mark.parametrize("original_format", [True, False])
@pytest.mark.filterwarnings("ignore:From 4B up")
def test_the_text_half_of_a_multimodal_gemma_3(tmp_path, original_format):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(
        text_config=fields_of("gemma3_text", final_logit_softcapping=None),
        vision_config={**sizes, "image_size": 28, "patch_size": 14},
        mm_tokens_per_image=4,
    )
    whole = noisy(transformers.Gemma3ForConditionalGeneration(config)).eval()
    whole.save_pretrained(tmp_path, save_original_format=original_format)
    model = modelzoo.from_pretrained(tmp_path)
    assert_same_logits(model, whole.to(DEVICE))
    comparison = modelzoo.compare(model)
    assert comparison.first is None and "model.layers.1" in str(comparison)
    model.save_pretrained(tmp_path / "text")
    assert_same_logits(model, reference(tmp_path / "text"))
    with pytest.raises(ValueError, match="multimodal checkpoint"):
        model.save_pretrained(tmp_path)
    config.text_config.final_logit_softcapping = 1.0
    with pytest.raises(ValueError, match="final_logit_softcapping"):
        modelzoo.from_config(config)


def test_every_slot_takes_a_subclass(checkpoint, family):
    stock = modelzoo.from_pretrained(checkpoint)
    builtins = {
        module.slot: type(module) for module in stock.modules() if isinstance(module, Swappable) and module.slot
    }
    if "qwen3" in family or "gemma3" in family:
        builtins["qk_norm"] = builtins["norm"]
    parts = {slot: type(f"Own_{slot}", (builtin,), {}) for slot, builtin in builtins.items()}
    model = modelzoo.from_pretrained(checkpoint, parts=parts)
    assert set(parts) >= {"norm", "linear", "attention", "block", "moe" if family in MOE_FAMILIES else "mlp"}
    assert set(parts.values()) <= set(map(type, model.modules()))
    assert [name for name, module in model.named_modules() if type(module) in builtins.values()] == ["lm_head"]
    assert_same_logits(model, stock)


@pytest.mark.parametrize("shape", SHAPES)
def test_published_configs_have_transformers_parameter_count(shape):
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(**json.loads(json.dumps(SHAPES[shape]))).get_text_config()
        expected = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    assert sum(p.numel() for p in modelzoo.from_config(SHAPES[shape], device="meta").parameters()) == expected


class TestReadingConfigs:
    def test_gemma_means_the_tanh_approximation_and_ties_by_default(self):
        model = modelzoo.from_config(SHAPES["gemma-2b"], device="meta")
        assert model.model.layers[0].mlp.act_fn.approximate == "tanh"
        assert model.lm_head.weight is model.model.embed_tokens.weight

    def test_a_sparse_gemma_3_config_takes_gemma_3s_defaults(self):
        model = modelzoo.from_config(SHAPES["gemma-3-4b"], device="meta")
        config = model.config
        assert (config.num_attention_heads, config.num_key_value_heads, config.head_dim) == (8, 4, 256)
        assert (config.vocab_size, config.rope_theta, config.local_rope_theta) == (262208, 1e6, 1e4)
        assert (config.rope_scheme.factor, hasattr(config.local_rope_scheme, "factor")) == (8, False)
        assert config.sliding_windows[:7] == (1024,) * 5 + (None, 1024)
        assert model.generation_config["eos_token_id"] == [1, 106]

    def test_gemma_3_in_float16_warns(self):
        with pytest.warns(UserWarning, match="overflow float16"):
            modelzoo.from_config(SHAPES["gemma-3-4b"], device="meta", dtype="float16")

    def test_a_layer_is_sparse_by_step_and_by_list(self):
        model = modelzoo.from_config(
            fields_of("qwen2_moe", num_hidden_layers=4, decoder_sparse_step=2, mlp_only_layers=[1])
        )
        assert [isinstance(block.mlp, MoE) for block in model.model.layers] == [False, False, False, True]

    @pytest.mark.parametrize(
        ("family", "overrides", "expected"),
        [
            ("qwen2", {"use_sliding_window": False}, {"sliding_windows": (None, None)}),
            ("qwen2", {"max_window_layers": 0}, {"sliding_windows": (4, 4)}),
            ("gemma2", {"num_hidden_layers": 1}, {"sliding_windows": (4,)}),
            ("gemma3_text", {"sliding_window_pattern": 1}, {"sliding_windows": (None, None)}),
            ("gemma3_text", {"rope_theta": 5.0}, {"rope_theta": 5, "local_rope_theta": 1e4}),
            ("gemma3_text", {"rope_local_base_freq": 5.0}, {"rope_theta": 1e6, "local_rope_theta": 5}),
            ("qwen3_moe", {"num_experts": 3}, {"num_experts": 3}),
            ("mixtral", {"num_experts": 3}, {"num_experts": 3}),
            ("gpt2", {"num_hidden_layers": 1}, {"num_hidden_layers": 1}),
        ],
        ids=str,
    )
    def test_an_override_beats_whatever_the_file_derived(self, family, checkpoint_of, overrides, expected):
        config = modelzoo.from_config(checkpoint_of(family), device="meta", overrides=overrides).config
        assert {name: getattr(config, name) for name in expected} == expected

    @pytest.mark.parametrize(
        ("family", "changes"),
        [
            ("gemma", {"use_bidirectional_attention": True}),
            ("gemma3_text", {"use_bidirectional_attention": True}),
            ("gemma3_text", {"attn_logit_softcapping": 9.0}),
            ("gpt2", {"add_cross_attention": True}),
            ("qwen2", {"layer_types": ["full_attention", "chunked_attention"]}),
            ("qwen2_moe", {"num_experts_per_tok": 6}),
            ("qwen3", {"partial_rotary_factor": 0.5}),
        ],
        ids=str,
    )
    def test_what_is_not_honoured_is_refused_by_name(self, family, changes):
        with pytest.raises(ValueError, match=next(iter(changes))):
            modelzoo.from_config(fields_of(family, **changes), device="meta")


def test_gpt2_refuses_a_position_past_its_table():
    with pytest.raises(ValueError, match="position 256, outside the context length of 256"):
        modelzoo.from_config(fields_of("gpt2"))(ids_tensor([1] * 257))


def test_a_routing_override_is_followed(checkpoint_of, kernels):
    class FirstChoiceOnly(MoE):
        def route(self, logits):
            weights, chosen = super().route(logits)
            return weights, torch.cat((chosen[:, :1], torch.full_like(chosen[:, 1:], -1)), 1)

    folder, prompts = checkpoint_of("qwen2_moe"), random_prompts(5)
    results = Engine.from_pretrained(folder, parts={"moe": FirstChoiceOnly}).generate(prompts, max_new_tokens=4)
    assert_follows(modelzoo.from_pretrained(folder, overrides={"num_experts_per_tok": 1}), prompts, results)

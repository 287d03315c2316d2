import pytest
import torch
import transformers
from torch import nn

import modelzoo
from modelzoo.checkpoint import CheckpointError
from modelzoo.layers import GatedMLP, GemmaRMSNorm, Linear, RMSNorm, RotaryEmbedding, TokenAttention
from modelzoo.models import GemmaBlock, LlamaBlock
from tests.support import TINY, assert_follows, greedy_without_cache, ids_tensor, noisy, random_prompts, token_logprobs

PROMPT = [5, 9, 2, 77, 31]


class GatedNorm(RMSNorm):
    def __init__(self, hidden_size, **options):
        super().__init__(hidden_size, **options)
        self.gate = nn.Parameter(torch.full((hidden_size,), 0.5))
        self.register_buffer("shift", torch.tensor(0.25))
        self.register_buffer("unsaved", torch.tensor(2.0), persistent=False)

    def forward_native(self, x):
        return super().forward_native(x) * torch.sigmoid(self.gate + self.shift) * self.unsaved


class IgnoresFirstToken(TokenAttention):
    def probabilities(self, scores, table):
        weights = super().probabilities(scores, table)
        weights = weights.masked_fill((table.positions == 0) & (table.query_positions[table.queries] > 0), 0)
        return weights / table.sum_per_query(weights)


def subclass(base):
    return type(f"My{base.__name__}", (base,), {})


def names_of(model, cls):
    return [name for name, module in model.named_modules() if isinstance(module, cls)]


def logits(model):
    return model(ids_tensor(PROMPT)).logits.detach()


class TestGatedNorm:
    def test_it_is_built_like_the_built_in_loaded_and_reported(self, tiny, caplog):
        model, stock = modelzoo.from_pretrained(tiny, parts={"norm": GatedNorm}), modelzoo.from_pretrained(tiny)
        norm = model.model.norm
        assert len(names_of(model, GatedNorm)) == 5
        assert norm.cast_x_before_out_mul
        assert torch.equal(norm.weight, stock.model.norm.weight)
        assert (norm.gate.unique().item(), norm.shift.item(), norm.unsaved.item()) == (0.5, 0.25, 2.0)
        assert "kept as constructed: model.layers.0.input_layernorm.gate" in caplog.text

    def test_its_arithmetic_runs_in_the_model_and_the_engine(self, tiny, kernels):
        model, scaled = modelzoo.from_pretrained(tiny, parts={"norm": GatedNorm}), modelzoo.from_pretrained(tiny)
        for name in names_of(scaled, RMSNorm):
            scaled.get_submodule(name).weight.mul_(2 * torch.tensor(0.75).sigmoid())
        torch.testing.assert_close(logits(model), logits(scaled), atol=1e-4, rtol=0)
        (result,) = modelzoo.Engine(model).generate(PROMPT, max_new_tokens=5)
        assert result.logprobs == pytest.approx(token_logprobs(scaled, PROMPT + result.token_ids)[-5:], abs=1e-4)

    def test_it_trains_saves_and_reloads_only_with_its_parts(self, tiny, tmp_path):
        model = modelzoo.from_pretrained(tiny, parts={"norm": GatedNorm})
        model(ids_tensor(PROMPT), labels=ids_tensor(PROMPT)).loss.backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        assert model.model.norm.gate.ne(0.5).all()
        model.save_pretrained(tmp_path)

        assert torch.equal(logits(modelzoo.from_pretrained(tmp_path, parts={"norm": GatedNorm})), logits(model))
        for parts in (None, {"model.norm": GatedNorm}):
            with pytest.raises(CheckpointError, match=r"custom parts.*input_layernorm was a .*GatedNorm"):
                modelzoo.from_pretrained(tmp_path, parts=parts)
        with pytest.raises(CheckpointError, match=r"extra .*gate"):
            modelzoo.from_pretrained(tmp_path, parts={"norm": RMSNorm})
        with pytest.raises(ValueError, match="modelzoo_llama"):
            transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize("build", [modelzoo.from_pretrained, modelzoo.from_config])
def test_tensors_that_ignore_the_default_device_go_to_the_models(tiny, build):
    values, ready_made = torch.linspace(0.5, 2, 48).numpy(), nn.Linear(48, 48)

    class Own(RMSNorm):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.register_buffer("ramp", torch.from_numpy(values), persistent=False)
            self.gain, self.mix = nn.Parameter(torch.from_numpy(values)), ready_made

        def forward_native(self, x):
            return self.mix(super().forward_native(x) * self.ramp * self.gain)

    model = build(tiny, parts={"norm": Own})
    assert {tensor.device for tensor in (*model.parameters(), *model.buffers())} == {model.device}
    assert model.model.norm.ramp.tolist() == model.model.norm.gain.tolist() == values.tolist()
    assert model.model.layers[0].input_layernorm.mix is ready_made
    assert_follows(model, [PROMPT], modelzoo.Engine(model).generate(PROMPT, max_new_tokens=5))


def test_editing_attention_probabilities_changes_generation(tiny, kernels):
    prompts = random_prompts(2, 9)
    model = modelzoo.from_pretrained(tiny, parts={"attention": IgnoresFirstToken})
    stock = modelzoo.from_pretrained(tiny)
    edited = modelzoo.Engine(model, max_batch_tokens=4).generate(prompts, max_new_tokens=5)
    assert [r.token_ids for r in edited] != [
        r.token_ids for r in modelzoo.Engine(stock).generate(prompts, max_new_tokens=5)
    ]
    for prompt, result in zip(prompts, edited, strict=True):
        # No token attending to the first is the same as there being none, since RoPE is relative.
        assert result.token_ids == greedy_without_cache(stock, prompt[1:], 5)
    torch.testing.assert_close(logits(model)[:, 1:], stock(ids_tensor(PROMPT[1:])).logits, atol=1e-4, rtol=0)


def test_learned_rope_frequencies_train_and_reload(tiny, tmp_path, triton_platform):
    class Learned(RotaryEmbedding):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.inv_freq = nn.Parameter(self.inv_freq)

    model = modelzoo.from_pretrained(tiny, parts={"rope": Learned})
    model(ids_tensor(PROMPT), labels=ids_tensor(PROMPT)).loss.backward()
    frequencies = model.model.rotary_emb.inv_freq
    frequencies.data -= frequencies.grad.sign()
    model.save_pretrained(tmp_path)
    assert frequencies.grad.any()
    assert torch.equal(
        modelzoo.from_pretrained(tmp_path, parts={"rope": Learned}).model.rotary_emb.inv_freq, frequencies
    )


def test_every_slot_at_once_changes_nothing_but_classes(tiny):
    builtins = {"norm": RMSNorm, "rope": RotaryEmbedding, "linear": Linear, "mlp": GatedMLP, "block": LlamaBlock}
    parts = {slot: subclass(cls) for slot, cls in builtins.items()}
    model = modelzoo.from_pretrained(tiny, parts=parts)
    assert [len(names_of(model, part)) for part in parts.values()] == [5, 1, 8, 2, 2]
    assert torch.equal(logits(model), logits(modelzoo.from_pretrained(tiny)))


@pytest.mark.parametrize(
    ("key", "base", "expected"),
    [
        ("model.layers.1.mlp", GatedMLP, ["model.layers.1.mlp"]),
        ("*.mlp", GatedMLP, ["model.layers.0.mlp", "model.layers.1.mlp"]),
        ("model.layers.*", LlamaBlock, ["model.layers.0", "model.layers.1"]),
        ("lm_head", Linear, ["lm_head"]),
    ],
)
def test_name_patterns(key, base, expected):
    part = subclass(base)
    model = modelzoo.from_config({**TINY, "tie_word_embeddings": True}, parts={key: part})
    assert names_of(model, part) == expected
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_a_name_beats_a_slot_and_a_dotted_path_names_a_class():
    other = subclass(RMSNorm)
    model = modelzoo.from_config(TINY, parts={"model.norm": other, "norm": f"{__name__}.GatedNorm"})
    assert (names_of(model, other), len(names_of(model, GatedNorm))) == (["model.norm"], 4)


def test_plain_modules_with_the_checkpoints_names_load(tiny):
    class PlainMLP(nn.Module):
        def __init__(self, hidden_size, intermediate_size, **_):
            super().__init__()
            self.gate_proj, self.up_proj = (nn.Linear(hidden_size, intermediate_size, bias=False) for _ in range(2))
            self.down_proj = nn.Linear(intermediate_size, hidden_size, bias=False)

        def forward(self, x):
            return self.down_proj(nn.functional.silu(self.gate_proj(x)) * self.up_proj(x))

    parts = {"mlp": PlainMLP, "linear": nn.Linear, "norm": lambda size, eps, **_: nn.RMSNorm(size, eps)}
    expected = logits(modelzoo.from_pretrained(tiny))
    torch.testing.assert_close(logits(modelzoo.from_pretrained(tiny, parts=parts)), expected, atol=1e-4, rtol=0)


def test_a_part_may_drop_weights_but_not_misname_them(tiny, caplog):
    modelzoo.from_pretrained(tiny, parts={"model.layers.0.mlp": nn.Identity})
    assert "model.layers.0.mlp.down_proj.weight" in caplog.text
    with pytest.raises(CheckpointError, match=r"no place for model.norm.weight, while its own model.norm.0.weight"):
        modelzoo.from_pretrained(
            tiny, parts={"model.norm": lambda *args, **kwargs: nn.Sequential(RMSNorm(*args, **kwargs))}
        )


def test_a_module_assigned_by_hand_is_saved_as_a_part(tiny, tmp_path):
    model = modelzoo.from_pretrained(tiny)
    model.model.norm = noisy(GatedNorm(TINY["hidden_size"])).to(model.device)
    model.save_pretrained(tmp_path)
    with pytest.raises(CheckpointError, match="custom parts"):
        modelzoo.from_pretrained(tmp_path)
    assert torch.equal(logits(modelzoo.from_pretrained(tmp_path, parts={"model.norm": GatedNorm})), logits(model))


def test_another_built_in_needs_a_factory():
    with pytest.raises(TypeError, match=r"derives from GemmaRMSNorm, but .* is a RMSNorm"):
        modelzoo.from_config(TINY, parts={"norm": subclass(GemmaRMSNorm)})
    for family, base in (("llama", GemmaBlock), ("gemma", LlamaBlock)):
        with pytest.raises(TypeError, match=f"derives from {base.__name__}"):
            modelzoo.from_config({**TINY, "model_type": family}, parts={"block": subclass(base)})
    model = modelzoo.from_config(TINY, parts={"norm": lambda size, eps, **_: GemmaRMSNorm(size, eps)})
    assert not model.model.norm.weight.any()


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"nrom": GatedNorm}, "'nrom' matches no replaceable module"),
        ({"model.layers.7.mlp": GatedMLP}, "matches no"),
        ({"moe": GatedMLP}, "matches no"),
        ({"norm": RMSNorm(4)}, "not a RMSNorm instance"),
        ({"norm": lambda size: None}, "could not be built .* cast_x_before_out_mul=True"),
        ({"norm": lambda *args, **kwargs: None}, "returned a NoneType"),
        ({"norm": "absent.Norm"}, "could not be imported"),
    ],
)
def test_bad_parts(parts, message):
    with pytest.raises((TypeError, ValueError), match=message):
        modelzoo.from_config(TINY, parts=parts)

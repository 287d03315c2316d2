"""Loading is the inverse of saving, whatever a family's `Naming`."""

import random

import pytest
import torch
from safetensors.torch import load_file

import modelzoo
from modelzoo.checkpoint import CheckpointError
from modelzoo.checkpoint.layout import Naming
from modelzoo.models import LlamaForCausalLM, MixtralForCausalLM
from modelzoo.models.loading import matching
from tests.families import tiny_model
from tests.models.loading.test_adapters import assert_same_logits, save_adapter
from tests.support import TINY, noisy

#: Square matrices, so that no shape gives a transpose away.
SQUARE = {"hidden_size": 16, "head_dim": 4, "intermediate_size": 16, "vocab_size": 16}
PAIRS = [
    ("input_layernorm", "post_attention_layernorm"), ("o_proj", "q_proj"), ("o_proj", "qkv_proj"),
    ("gate_proj", "down_proj"), ("layers.0", "layers.1"), ("lm_head", "model.embed_tokens"), ("mlp", "ffn"),
]  # fmt: skip
SPELLINGS = [(r"^", "model."), ("o_proj", "out"), ("input_layernorm", "post_attention_layernorm"), (r"^model\.", "")]


def swap(one, other):
    return (rf"\b{one}\.", "@."), (rf"\b{other}\.", f"{one}."), ("@", other)


def random_naming(draw):
    transposed = draw.sample(["o_proj", "q_proj", "down_proj", "lm_head", "embed_tokens", "norm"], draw.randint(0, 2))
    return Naming(
        renames=sum((swap(*pair) for pair in draw.sample(PAIRS, draw.randint(0, 3))), ()),
        spellings=tuple(draw.sample(SPELLINGS, draw.randint(0, 2))),
        transposed="|".join(rf"{name}\.weight$" for name in transposed) or "$^",
        splits_packed=draw.random() < 0.6,
    )


def assert_same_weights(model, expected):
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), atol=0, rtol=0)


def emptied(model):
    for parameter in model.parameters():
        parameter.data.zero_()
    return model


@pytest.mark.parametrize("seed", range(24))
def test_any_naming_round_trips(seed, tmp_path, monkeypatch):
    draw = random.Random(seed)
    family, cls = draw.choice([("llama", LlamaForCausalLM), ("mixtral", MixtralForCausalLM)])
    monkeypatch.setattr(cls, "naming", random_naming(draw))
    model = tiny_model(family, **SQUARE, tie_word_embeddings=draw.random() < 0.3)
    model.save_pretrained(tmp_path)
    assert_same_weights(loaded := modelzoo.from_pretrained(tmp_path), model)
    matching.replace_weights(emptied(loaded), model.state_dict(), partial=False)
    assert_same_weights(loaded, model)
    for tensors in (dict(model.state_dict()), load_file(tmp_path / "model.safetensors")):
        try:
            emptied(loaded).load_weights(tensors)
        except CheckpointError as error:
            assert "one thing in the model and another" in str(error) and not cls.naming.splits_packed
        else:
            assert_same_weights(loaded, model)


@pytest.fixture
def named(monkeypatch):
    def build(fields=SQUARE, **options):
        monkeypatch.setattr(LlamaForCausalLM, "naming", Naming(**options))
        return noisy(modelzoo.from_config(TINY | fields))

    return build


def test_a_transposed_matrix_under_its_own_name(named, tmp_path):
    (model := named(transposed=r"o_proj\.weight$")).save_pretrained(tmp_path)
    stored = load_file(tmp_path / "model.safetensors")["model.layers.0.self_attn.o_proj.weight"]
    assert torch.equal(stored, model.model.layers[0].self_attn.o_proj.weight.T.cpu())
    assert_same_weights(modelzoo.from_pretrained(tmp_path), model)
    shallow = modelzoo.from_pretrained(tmp_path, overrides={"num_hidden_layers": 1})
    assert_same_weights(shallow.model.layers[0], model.model.layers[0])

    (tmp_path / "model.safetensors").unlink()
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    assert_same_weights(modelzoo.from_pretrained(tmp_path), model)


def test_a_lone_tensor_goes_by_its_shape_or_is_refused(named):
    name = "model.layers.0.self_attn.o_proj.weight"
    model = named({}, transposed=r"o_proj\.weight$")
    for transposes in (False, True):
        weight = torch.randn_like(model.get_parameter(name))
        model.load_weights({name: weight.T if transposes else weight}, partial=True)
        assert torch.equal(model.get_parameter(name), weight)
    with pytest.raises(CheckpointError, match="load_state_dict"):
        named(transposed=r"o_proj\.weight$").load_weights({name: torch.eye(16)}, partial=True)


def test_two_tensors_under_one_name_are_refused(named, tmp_path):
    with pytest.raises(CheckpointError, match=r"both .*input_layernorm.weight and .*post_attention_layernorm"):
        named(renames=(("post_attention_layernorm", "input_layernorm"),)).save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "targets"),
    [({"transposed": r"o_proj\.weight$"}, ["o_proj"]), ({"renames": swap("layers.0", "layers.1")}, ["qkv_proj"])],
)
def test_an_adapter_for_our_own_names(named, tmp_path, options, targets):
    (model := named({}, **options)).save_pretrained(tmp_path / "base")
    adapted = save_adapter(model, tmp_path / "lora", target_modules=["o_proj", *targets])
    assert_same_logits(modelzoo.from_pretrained(tmp_path / "base", adapter=tmp_path / "lora"), adapted)

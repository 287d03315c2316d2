import json
from dataclasses import dataclass

import pytest
import torch
import transformers

import modelzoo
from modelzoo.layers import Embedding, RMSNorm, RotaryEmbedding
from modelzoo.layers.rope.schemes import LinearScheme, RopeScheme
from modelzoo.models import CausalLM, Decoder, DecoderBlock, DecoderConfig, LlamaForCausalLM, SelfAttention
from tests.support import DEVICE, TINY, assert_follows, noisy


def config_of(overrides=None, **fields):
    return modelzoo.from_config({**TINY, **fields}, device="meta", overrides=overrides).config


@pytest.mark.parametrize(
    "fields",
    [
        {"rope_theta": 500000.0},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 500000.0}},
        {"rope_theta": 7.0, "rope_parameters": {"rope_type": "default", "rope_theta": 500000.0}},
    ],
)
def test_both_layouts_of_the_rope_base(fields):
    assert config_of(**fields).rope_theta == 500000
    assert config_of({"rope_theta": 9.0}, **fields).rope_theta == 9
    scaled = config_of({"rope_scaling": {"type": "linear", "factor": 2.0}}, **fields)
    assert (scaled.rope_theta, scaled.rope_scheme) == (500000, LinearScheme(2.0))


@pytest.mark.parametrize(
    "names", [{"type": "linear"}, {"rope_type": "linear"}, {"type": "dynamic", "rope_type": "linear"}]
)
def test_type_or_rope_type(names):
    scaling = {**names, "factor": 2.0}
    assert config_of(rope_scaling=scaling).rope_scheme == LinearScheme(2.0)
    assert config_of({"rope_scaling": None}, rope_scaling=scaling).rope_scheme == RopeScheme()


def test_head_dim_is_given_or_derived():
    assert config_of(head_dim=128).head_dim == 128
    assert config_of(head_dim=None).head_dim == 12
    assert config_of({"hidden_size": 80}, head_dim=None).head_dim == 20


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model_type": "mamba"}, "Unknown architecture: model_type is 'mamba'"),
        ({"model_type": None}, "no model_type"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "names LlamaForSequenceClassification"),
        ({"rope_scaling": {"rope_type": "mystery", "factor": 2.0}}, "Unknown RoPE scheme 'mystery'"),
        ({"rope_scaling": {"factor": 2.0}}, "no 'rope_type'"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 2.0}}, "low_freq_factor"),
        ({"quantization_config": {"quant_method": "gptq"}}, r"quantized \(gptq\)"),
        ({"hidden_act": "relu2"}, "activation 'relu2'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"is_causal": False}, "is_causal"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_hidden_layers": 0}, "num_hidden_layers"),
        ({"num_key_value_heads": 3}, "multiple of num_kv_heads"),
        ({"pad_token_id": 101}, "pad_token_id"),
        ({"overrides": {"num_hiden_layers": 1}}, "Did you mean 'num_hidden_layers'"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(fields, message):
    with pytest.raises(ValueError, match=message):
        config_of(**fields)


def test_every_form_of_config(tiny, tmp_path):
    fields = json.loads((tiny / "config.json").read_text())
    (tmp_path / "notepad.json").write_text(json.dumps(fields, indent=1), encoding="utf-8-sig", newline="\r\n")
    forms = [
        tiny,
        str(tiny / "config.json"),
        fields,
        transformers.AutoConfig.from_pretrained(tiny),
        tmp_path / "notepad.json",
    ]
    assert len({modelzoo.from_config(form, device="meta").config for form in forms}) == 1


def test_random_weights_are_drawn_as_transformers_does():
    model = modelzoo.from_config(
        {**TINY, "tie_word_embeddings": True, "pad_token_id": 3, "mlp_bias": True}, dtype="bfloat16"
    )
    block = model.model.layers[1]
    assert not model.training
    assert {(p.device.type, p.dtype) for p in model.parameters()} == {(DEVICE.type, torch.bfloat16)}
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert block.mlp.down_proj.weight.std().item() == pytest.approx(0.02, rel=0.1)
    assert block.input_layernorm.weight.eq(1).all()
    assert not block.mlp.down_proj.bias.any()
    assert not model.lm_head.weight[3].any()
    assert torch.get_default_dtype() == torch.float32


def test_registering_a_family(tmp_path):
    @modelzoo.register_family("alpaca")
    class AlpacaForCausalLM(LlamaForCausalLM):
        pass

    modelzoo.from_config({**TINY, "model_type": "alpaca"}).save_pretrained(tmp_path)
    assert isinstance(modelzoo.from_pretrained(tmp_path), AlpacaForCausalLM)
    with pytest.raises(ValueError, match="already belongs to LlamaForCausalLM"):
        modelzoo.register_family("llama")(AlpacaForCausalLM)


def test_a_family_with_its_own_config_class_buffers_and_parameters(tmp_path):
    class OwnConfig(transformers.PreTrainedConfig):
        model_type = "own"
        gain: float = 2.0

    @dataclass(frozen=True, kw_only=True)
    class Settings(DecoderConfig):
        gain: float

    class Block(DecoderBlock):
        def __init__(self, config, layer_index):
            super().__init__(layer_index)
            self.self_attn = SelfAttention(config, layer_index)
            self.gain = torch.nn.Parameter(torch.tensor(config.gain))
            self.register_buffer("ramp", torch.linspace(0, 1, config.hidden_size), persistent=False)

        def forward(self, hidden, rotation, batch=None):
            return hidden + self.gain * self.ramp * self.self_attn(hidden, rotation, batch)

    @modelzoo.register_family("own")
    class OwnForCausalLM(CausalLM):
        source_config_class = OwnConfig
        read_config = Settings.read

        def __init__(self, config):
            embedding, norm = Embedding(config.vocab_size, config.hidden_size), RMSNorm(config.hidden_size)
            super().__init__(config, Decoder(embedding, [Block(config, 0)], norm, RotaryEmbedding(config.head_dim)))

    rest = {"hidden_act": "silu", "attention_dropout": 0.0, "tie_word_embeddings": True, "initializer_range": 0.2}
    model = modelzoo.from_config({**TINY, **rest, "model_type": "own"}, overrides={"gain": 3.0})
    assert (model.model.layers[0].gain.item(), model.model.layers[0].ramp[-1].item()) == (3, 1)
    noisy(model).save_pretrained(tmp_path)
    engine = modelzoo.Engine.from_pretrained(tmp_path)
    assert engine.model.config == model.config
    assert_follows(model, [[1, 2, 3]], engine.generate([1, 2, 3], max_new_tokens=5))

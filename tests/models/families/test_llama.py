import pytest
import torch

import modelzoo
from tests.support import DEVICE, ROPE_SCHEMES, TINY, ids_tensor, random_prompts, reference, save_tiny_llama

VARIANTS = {
    "plain": {},
    "tied": {"tie_word_embeddings": True},
    "biases": {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.1},
    "one-kv-head": {"num_key_value_heads": 1, "head_dim": 24},
    "gelu": {"hidden_act": "gelu", "num_key_value_heads": 4},
    "gelu-tanh": {"hidden_act": "gelu_pytorch_tanh"},
    **{name: {"rope_parameters": {**rope}, "max_position_embeddings": 36} for name, rope in ROPE_SCHEMES.items()},
}


def assert_agree(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("variant", VARIANTS)
@torch.no_grad()
def test_logits(variant, tmp_path):
    folder, ids = save_tiny_llama(tmp_path, **VARIANTS[variant]), ids_tensor(*random_prompts(40, 40))
    assert_agree(modelzoo.from_pretrained(folder)(ids).logits, reference(folder)(ids).logits)


@pytest.mark.parametrize("path", ["default", "kernels"])
def test_padding_positions_and_packed_documents(tiny, path, request):
    if path == "kernels":
        request.getfixturevalue("kernels")
    ours, theirs, ids = modelzoo.from_pretrained(tiny), reference(tiny), ids_tensor(*random_prompts(7, 7, 7))
    mask = ids_tensor([0, 0, 0, 1, 1, 1, 1], [1, 1, 0, 0, 0, 0, 0], [1, 0, 1, 1, 0, 1, 1])
    comparable = mask.cumsum(-1) > 0  # Left padding sees nothing, so its logits mean nothing.
    for arguments in (
        {"attention_mask": mask},
        {"attention_mask": mask.bool(), "position_ids": (mask.cumsum(-1) - 1).clamp(min=0)},
        {"position_ids": ids_tensor([0, 1, 2, 0, 1, 0, 1], [5, 6, 7, 8, 9, 10, 11], [0, 0, 1, 2, 3, 0, 1])},
    ):
        logits = ours(ids, **arguments).logits
        assert logits.isfinite().all()
        assert_agree(logits[comparable], theirs(ids, **arguments, use_cache=False).logits[comparable])


def test_hidden_states_embeddings_loss_and_gradients(tiny):
    ours, theirs, ids = modelzoo.from_pretrained(tiny), reference(tiny), ids_tensor(*random_prompts(9, 9))
    embeds = torch.randn(2, 9, TINY["hidden_size"], device=DEVICE, requires_grad=True)
    arguments = {"inputs_embeds": embeds, "labels": ids.where(ids > 30, -100), "output_hidden_states": True}
    projected = []
    ours.lm_head.register_forward_hook(lambda *_: projected.append(1))
    for extra in ({}, {"num_items_in_batch": 50}):
        actual, expected = ours(**arguments, **extra), theirs(**arguments, **extra)
        assert_agree(actual.loss, expected.loss)
    assert len(projected) == 2
    assert_agree(actual.logits, expected.logits)
    assert len(projected) == 2
    torch.testing.assert_close(actual.hidden_states, expected.hidden_states, atol=1e-4, rtol=1e-4)
    assert_agree(
        torch.autograd.grad(actual.loss, [embeds, ours.model.layers[0].self_attn.o_proj.weight]),
        torch.autograd.grad(expected.loss, [embeds, theirs.model.layers[0].self_attn.o_proj.weight]),
    )


def test_hooks_see_the_residual_stream(tiny):
    model, seen = modelzoo.from_pretrained(tiny), []
    model.model.layers[0].register_forward_hook(lambda _, args, out: seen.append(out))
    output = model(ids_tensor([1, 2, 3]), output_hidden_states=True)
    assert seen[0].shape == (1, 3, TINY["hidden_size"])
    assert seen[0] is output.hidden_states[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"input_ids": [[1, 101]]}, "token id 101, outside the vocabulary of 101"),
        ({"input_ids": [[-1, 1]]}, "token id -1"),
        ({"input_ids": [[1, 2]], "labels": [[1, 500]]}, "labels holds the token id 500"),
        ({"input_ids": [1, 2]}, r"\[batch, tokens\]"),
        ({"input_ids": [[1, 2]], "attention_mask": [[1]]}, "attention_mask must be"),
        ({"input_ids": [[1, 2]], "attention_mask": [[-1e9, 0.0]]}, "only 0 and 1"),
        ({}, "exactly one"),
    ],
)
def test_bad_input(tiny, arguments, message):
    with pytest.raises(ValueError, match=message):
        modelzoo.from_pretrained(tiny)(
            **{name: torch.tensor(value, device=DEVICE) for name, value in arguments.items()}
        )

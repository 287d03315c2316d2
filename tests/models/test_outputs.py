"""The logits beside a loss are those of the forward pass, the head decides their width, and micro-batches add up."""

import peft
import pytest
import torch
from torch import nn

import modelzoo
from modelzoo import Engine
from modelzoo.layers import Embedding, Linear, LogitsProcessor, logits
from tests.families import MOE_FAMILIES, tiny_model
from tests.support import DEVICE, assert_follows, ids_tensor, random_prompts, token_logprobs


@pytest.fixture(params=["kept", "too large to keep"])
def are_kept(request, monkeypatch):
    if request.param != "kept":
        monkeypatch.setattr(logits, "_LOGITS_PER_SLICE", 101)
    return request.param == "kept"


@pytest.fixture
def ids():
    return ids_tensor(*random_prompts(9, 9))


@pytest.mark.parametrize("first_reader", [torch.no_grad, torch.inference_mode])
def test_a_metric_leaves_the_logits_their_gradient(are_kept, ids, first_reader):
    model = tiny_model()
    out = model(ids, labels=ids)
    with first_reader():
        out.logits.argmax(-1)
    z_losses = (each.logits.logsumexp(-1).square().mean() for each in (out, model(ids)))
    torch.testing.assert_close(*(torch.autograd.grad(loss, list(model.parameters())) for loss in z_losses))


def test_the_forward_passs_modes_hold(are_kept, ids):
    model = tiny_model()
    with torch.no_grad(), torch.autocast(DEVICE.type, torch.bfloat16):
        out, expected = model(ids, labels=ids), model(ids).logits
    assert not out.logits.requires_grad and torch.equal(out.logits, expected)


CHANGES = {
    "optimiser": lambda model: torch.optim.SGD(model.parameters(), 1.0).step(),
    "fused optimiser": lambda model: torch.optim.AdamW(model.parameters(), 0.1, fused=True).step(),
    "one weight": lambda model: model.lm_head.weight.data[5, 7].add_(1),
    "new weight": lambda model: setattr(model.lm_head, "weight", nn.Parameter(-model.lm_head.weight)),
    "hook": lambda model: model.lm_head.register_forward_hook(lambda _, args, out: -out),
    "setting": lambda model: setattr(model.logits_processor, "scale", 2.0),
}


@pytest.mark.parametrize("change", CHANGES)
def test_logits_read_after_a_change_are_the_passs_or_an_error(are_kept, ids, change):
    model = tiny_model()
    out, expected = model(ids, labels=ids), model(ids).logits
    out.loss.backward()
    CHANGES[change](model)
    if are_kept:
        torch.testing.assert_close(out.logits, expected)
    else:
        with pytest.raises(RuntimeError, match="before the optimizer's step"):
            out.logits.sum()


def test_a_hook_or_an_adapter_that_has_gone_still_counts(are_kept, ids):
    model = tiny_model()
    with model.lm_head.register_forward_hook(lambda _, args, out: -out):
        out, expected = model(ids, labels=ids), model(ids).logits
    torch.testing.assert_close(out.logits, expected)
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False))
    with adapted.disable_adapter():
        out, expected = adapted(ids, labels=ids), adapted(ids).logits
    torch.testing.assert_close(out.logits, expected)


def test_a_compiled_model_gives_its_loss_and_logits(are_kept, ids):
    model = tiny_model(num_hidden_layers=1)
    out, expected = torch.compile(model, fullgraph=True, backend="eager")(ids, labels=ids), model(ids, labels=ids)
    torch.testing.assert_close((out.loss, out.logits), (expected.loss, expected.logits), atol=1e-4, rtol=1e-4)


class Sharpened(LogitsProcessor):
    def forward_native(self, *args):
        return 2 * super().forward_native(*args)


@pytest.mark.parametrize("parts", [None, {"logits_processor": Sharpened}])
@pytest.mark.parametrize("how", ["modules", "torch's modules", "weights"])
def test_a_larger_head_and_embedding(are_kept, how, parts):
    model = tiny_model(parts=parts)
    engine = Engine(model)
    engine.generate([1, 2], max_new_tokens=4)
    if how == "weights":
        model.lm_head.weight = model.model.embed_tokens.weight = nn.Parameter(torch.randn(300, 48, device=DEVICE))
    else:
        table, head = (Embedding, Linear) if how == "modules" else (nn.Embedding, nn.Linear)
        model.model.embed_tokens, model.lm_head = table(300, 48).to(DEVICE), head(48, 300).to(DEVICE)
    prompt = [250, 3, 299, 101, 7, 180]
    out = model(ids_tensor(prompt), labels=ids_tensor(prompt))
    assert out.logits.shape[-1] == 300 and out.loss.item() == pytest.approx(-sum(token_logprobs(model, prompt)) / 5)
    results = engine.generate([prompt], max_new_tokens=8)
    assert max(results[0].token_ids) > 100
    assert_follows(model, [prompt], results)
    assert engine.score(prompt)[0].logprobs == pytest.approx(token_logprobs(model, prompt), abs=1e-4)


def test_a_head_and_an_embedding_of_different_sizes():
    model = tiny_model()
    engine, model.lm_head = Engine(model), Linear(48, 300).to(DEVICE)
    with pytest.raises(ValueError, match="head has 300 tokens, and the embedding only 101"):
        engine.generate([1])
    model.logits_processor.vocab_size = 50
    assert model(ids_tensor([100])).logits.shape[-1] == 50
    assert max(engine.generate([100], max_new_tokens=9, repetition_penalty=1.5)[0].token_ids) < 50
    with pytest.raises(ValueError, match="id 60, beyond the head's 50"):
        engine.score([100, 60])
    with pytest.raises(ValueError, match="token id 60"):
        model(ids_tensor([1, 60]), labels=ids_tensor([1, 60]))


@pytest.mark.parametrize("family", MOE_FAMILIES)
def test_micro_batches_share_one_balancing_loss(checkpoint, ids):
    model = modelzoo.from_pretrained(checkpoint, overrides={"router_aux_loss_coef": 1.0, "output_router_logits": True})
    whole = model(ids.repeat(4, 1), labels=ids.repeat(4, 1))
    parts = [model(ids, labels=ids, num_items_in_batch=4 * 16) for _ in range(4)]
    torch.testing.assert_close((sum(part.loss for part in parts), parts[0].aux_loss), (whole.loss, whole.aux_loss))

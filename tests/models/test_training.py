import copy

import peft
import pytest
import torch

import modelzoo
from modelzoo import Engine
from modelzoo.checkpoint import CheckpointError
from modelzoo.layers import MoE, logits
from modelzoo.platforms import strict, use_platform
from tests.families import MOE_FAMILIES, fields_of
from tests.support import ON_GPU, assert_follows, ids_tensor, noisy, random_prompts, reference


def training_batch(layout, family="llama", rows=2, tokens=9):
    ids = ids_tensor(*random_prompts(*[tokens] * rows))
    batch = {"input_ids": ids, "labels": ids.where(ids > 20, -100)}
    if layout == "padded":
        batch["attention_mask"] = torch.ones_like(ids)
        batch["attention_mask"][0, -3:], batch["labels"][0, -3:] = 0, -100
    if layout == "packed":
        batch["position_ids"] = (torch.arange(tokens, device=ids.device) % 6).expand(rows, -1)
    return batch | ({"output_router_logits": True} if family in MOE_FAMILIES else {})


def gradients(model, batch):
    model.zero_grad()
    model(**batch, use_cache=False).loss.backward()
    return {name: parameter.grad.float() for name, parameter in model.named_parameters()}


def in_our_layout(named_gradients, checkpoint):
    holder = modelzoo.from_pretrained(checkpoint)
    holder.load_weights(named_gradients)
    return {name: parameter.detach() for name, parameter in holder.named_parameters()}


@pytest.mark.parametrize("layout", ["plain", "padded", "packed"])
def test_gradients(checkpoint, family, layout):
    batch = training_batch(layout, family)
    actual, expected = (gradients(load(checkpoint), batch) for load in (modelzoo.from_pretrained, reference))
    torch.testing.assert_close(actual, in_our_layout(expected, checkpoint), atol=1e-4, rtol=1e-4)


def test_gradients_through_the_triton_kernels(checkpoint, family, triton_platform):
    model, batch = modelzoo.from_pretrained(checkpoint), training_batch("packed", family, rows=1)
    with strict():
        actual = gradients(model, batch)
    with use_platform("native"):
        torch.testing.assert_close(actual, gradients(model, batch), atol=1e-4, rtol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["plain", "packed"])
def test_gradient_error_in_bf16(checkpoint, family, layout):
    batch = training_batch(layout, family, rows=64, tokens=200)
    with strict():
        ours = gradients(modelzoo.from_pretrained(checkpoint, dtype=torch.bfloat16), batch)
    theirs, truth = (
        in_our_layout(gradients(reference(checkpoint, dtype), batch), checkpoint)
        for dtype in (torch.bfloat16, torch.float32)
    )
    errors = [torch.cat([(found[name] - truth[name]).flatten() for name in truth]).norm() for found in (ours, theirs)]
    print(f"{family} gradients: {errors[0] / errors[1]:.2f} times transformers' error")
    assert errors[0] <= 1.5 * errors[1]


def test_a_step_then_a_save_equals_the_same_step_in_transformers(checkpoint, family, tmp_path):
    ours, theirs, batch = modelzoo.from_pretrained(checkpoint), reference(checkpoint), training_batch("padded", family)
    for model in (ours, theirs):
        gradients(model, batch)
        # Adam's first step is the gradient's sign, which rounding decides near zero unless eps is large.
        torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3, weight_decay=0.1).step()
    ours.save_pretrained(tmp_path, max_shard_size="60KB")
    torch.testing.assert_close(reference(tmp_path).state_dict(), theirs.state_dict(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", MOE_FAMILIES)
@pytest.mark.parametrize("layout", ["plain", "padded"])
def test_router_logits_and_the_balancing_loss(checkpoint, family, layout):
    batch = training_batch(layout, family)
    actual, expected = (load(checkpoint)(**batch) for load in (modelzoo.from_pretrained, reference))
    real = batch.get("attention_mask", torch.ones(18)).flatten().bool().cpu()
    for ours, theirs in zip(actual.router_logits, expected.router_logits, strict=True):
        torch.testing.assert_close(ours[real], theirs[real], atol=1e-4, rtol=0)
    torch.testing.assert_close((actual.aux_loss, actual.loss), (expected.aux_loss, expected.loss))

    by_config = modelzoo.from_pretrained(checkpoint, overrides={"output_router_logits": True})
    assert by_config(batch["input_ids"]).aux_loss is not None
    assert all(module.recorded_logits is None for module in by_config.modules() if isinstance(module, MoE))


@pytest.mark.parametrize(
    ("family", "field"),
    [
        ("llama", "attention_dropout"),
        ("mixtral", "router_jitter_noise"),
        *(("gpt2", f"{x}_pdrop") for x in ("attn", "embd", "resid")),
    ],
)
def test_dropout_and_jitter_apply_in_training_mode_only(family, field):
    off = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0) if family == "gpt2" else {}
    model, ids = noisy(modelzoo.from_config(fields_of(family, **off | {field: 0.3}))), ids_tensor([1, 2, 3, 4])
    assert torch.equal(model(ids).logits, model(ids).logits)
    model.train()
    assert not torch.equal(model(ids).logits, model(ids).logits)
    results = Engine(model).generate([1, 2, 3], max_new_tokens=5)
    assert all(module.training for module in model.modules())
    assert_follows(model.eval(), [[1, 2, 3]], results)


@pytest.mark.parametrize("family", ["qwen2_moe", "gpt2"])
@pytest.mark.parametrize("platform", ["native", "cuda" if ON_GPU else "cpu"])
def test_checkpointing_and_a_sliced_loss_keep_less_and_change_nothing(checkpoint, family, platform, monkeypatch):
    model, batch = modelzoo.from_pretrained(checkpoint).train(), training_batch("packed", family)

    def step():
        saved = []
        torch.manual_seed(0)
        with (
            use_platform(platform),
            torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()) or x, lambda x: x),
        ):
            loss = model(**batch).loss
        return torch.autograd.grad(loss, list(model.parameters())), sum(saved)

    expected, kept = step()
    model.gradient_checkpointing_enable()
    monkeypatch.setattr(logits, "_LOGITS_PER_SLICE", 101)
    actual, kept_now = step()
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-5)
    assert kept_now < kept / 3


@pytest.mark.parametrize("change", ["lm_head", "logits_processor", "weight"])
def test_a_sliced_loss_keeps_a_change_that_ends_before_the_backward_pass(tiny, change, monkeypatch):
    model, batch = modelzoo.from_pretrained(tiny), training_batch("plain")
    bias, weight = torch.randn(101, device=model.device), 2 * model.lm_head.weight

    def gradient():
        if change == "weight":
            loss = torch.func.functional_call(model, {"lm_head.weight": weight}, kwargs=batch).loss
        else:
            with model.get_submodule(change).register_forward_hook(lambda _, args, out: out + bias):
                loss = model(**batch).loss
        return torch.autograd.grad(loss, model.model.norm.weight)

    expected = gradient()
    monkeypatch.setattr(logits, "_LOGITS_PER_SLICE", 101)
    torch.testing.assert_close(gradient(), expected)


@pytest.mark.parametrize("family", ["gemma2", "qwen2_moe"])
def test_mixed_precision(checkpoint, family, triton_platform):
    model, batch = modelzoo.from_pretrained(checkpoint), training_batch("plain", family, rows=1)
    expected = gradients(model, batch)
    with strict(), torch.autocast(model.device.type, torch.float16):
        loss = model(**batch).loss
    for actual, truth in zip(torch.autograd.grad(loss, list(model.parameters())), expected.values(), strict=True):
        assert (actual - truth).norm() < 0.05 * truth.norm()


class TestReplacingWeights:
    def test_a_live_engine_sees_a_transformers_models_weights(self, checkpoint):
        engine, theirs, prompts = Engine.from_pretrained(checkpoint), noisy(reference(checkpoint)), random_prompts(4)
        kept = copy.deepcopy(engine.model.state_dict())
        before = engine.generate(prompts, max_new_tokens=5)
        engine.model.load_weights(theirs.state_dict())
        assert_follows(theirs, prompts, engine.generate(prompts, max_new_tokens=5))
        engine.model.load_weights(kept.items())
        assert engine.generate(prompts, max_new_tokens=5) == before

    def test_a_bad_update_changes_nothing(self, tiny):
        model = modelzoo.from_pretrained(tiny)
        kept, update = (
            copy.deepcopy(model.state_dict()),
            {"model.layers.0.self_attn.k_proj.weight": torch.zeros(32, 48)},
        )
        for weights, partial, message in (
            (update, False, "missing"),
            (update | {"model.nrom.weight": torch.zeros(48)}, True, "no place"),
            (update | {"model.norm.weight": torch.zeros(1)}, True, "shapes"),
        ):
            with pytest.raises(CheckpointError, match=message):
                model.load_weights(weights, partial=partial)
        torch.testing.assert_close(model.state_dict(), kept, atol=0, rtol=0)
        model.load_weights(update, partial=True)
        assert (
            model.model.layers[0].self_attn.qkv_proj.weight.any(-1).tolist() == [True] * 64 + [False] * 32 + [True] * 32
        )


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen2_moe", "mixtral"])
@pytest.mark.parametrize("task_type", [None, "CAUSAL_LM"])
def test_peft_trains_lora_and_the_engine_follows_it(checkpoint, task_type, tmp_path):
    config = peft.LoraConfig(task_type=task_type, target_modules=["qkv_proj", "o_proj"], r=4)
    model, batch = peft.get_peft_model(modelzoo.from_pretrained(checkpoint), config), training_batch("plain")
    engine, prompts = Engine(model), random_prompts(5)
    optimizer, losses = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=0.01), []
    for _ in range(4):
        losses.append(model(**batch).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < losses[0]

    results = engine.generate(prompts, max_new_tokens=6)
    with model.disable_adapter():
        assert_follows(reference(checkpoint), prompts, engine.generate(prompts, max_new_tokens=6))
    model.save_pretrained(tmp_path / "adapter")
    assert_follows(
        peft.PeftModel.from_pretrained(modelzoo.from_pretrained(checkpoint), tmp_path / "adapter"), prompts, results
    )
    model.merge_and_unload().save_pretrained(tmp_path)
    assert_follows(reference(tmp_path), prompts, results)

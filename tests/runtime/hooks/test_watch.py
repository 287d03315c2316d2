"""A hook whose edit a packed step would falsify is refused by name. Other hooks run, once for each step."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from modelzoo import Engine
from tests.families import TINY, tiny_model
from tests.support import DEVICE, assert_follows, ids_tensor, random_prompts, token_logprobs

WIDTH = TINY["hidden_size"]
BLOCK = "model.layers.0"


def hooked(function, name=BLOCK, **options):
    model = tiny_model(**options)
    model.get_submodule(name).register_forward_hook(lambda _, args, out: function(out))
    return model


def adding_at(*index):
    def edit(out):
        out[index] += 3

    return edit


def through_a_buffer(out):
    earlier = torch.zeros_like(out)
    earlier[..., 1:, :] = out[..., :-1, :]
    return out + earlier


def after_reading(out):
    print(out.norm().item(), out.float().cpu().numpy().mean())
    return out + out.roll(1, -2)


def through_data(out):
    out.data[..., -1, :] *= 2


ALL = slice(None)
MIXERS = {
    "shift": lambda out: out + F.pad(out, (0, 0, 1, -1)),
    "far shift": lambda out: out + F.pad(out, (0, 0, 20, 0))[..., :-20, :],
    "running sum": lambda out: out.cumsum(-2),
    "centring": lambda out: out - out.mean(-2, keepdim=True),
    "a scale for all": lambda out: out / out.std(),
    "a buffer": through_a_buffer,
    "after reading values": after_reading,
    "noise too": lambda out: out.roll(1, -2) + torch.randn_like(out),
}
PICKERS = {
    "last": adding_at(..., -1, ALL),
    "first": adding_at(..., 0, ALL),
    "some neurons of the last": adding_at(..., -1, torch.tensor([1, 2])),
    "data": through_data,
    "arange": lambda out: out + torch.arange(out.shape[-2]).to(out)[:, None],
}
FROM_THE_FRONT = {
    "last": adding_at(ALL, -1),
    "all but the first": adding_at(ALL, slice(1, None)),
    "as if a tuple": adding_at(0),
    "dim=1": lambda out: F.normalize(out, dim=1),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        pytest.param(edit, cause, id=f"{cause}: {name}")
        for cause, edits in (("lets tokens meet", MIXERS), ("picks tokens", PICKERS), ("counts dim", FROM_THE_FRONT))
        for name, edit in edits.items()
    ],
)
def test_an_edit_that_depends_on_the_packing_is_named(edit, cause, dtype):
    engine, prompts = Engine(hooked(edit, dtype=dtype)), random_prompts(23, 9)
    for call in (lambda: engine.score(prompts), lambda: engine.generate(prompts, max_new_tokens=2)):
        with pytest.raises(ValueError, match=f"^A hook on {BLOCK} {cause}"):
            call()


@pytest.mark.parametrize("edit", [MIXERS["shift"], MIXERS["running sum"], PICKERS["first"], adding_at(..., 3, ALL)])
def test_one_sequence_in_one_step_is_scored_as_the_model_does(edit):
    model, (prompt,) = hooked(edit), random_prompts(9)
    assert Engine(model).score(prompt)[0].logprobs == pytest.approx(token_logprobs(model, prompt), abs=1e-4)
    with pytest.raises(ValueError, match="A hook on"):
        Engine(model, max_batch_tokens=4).score(prompt)


@pytest.mark.parametrize(
    "edit", [MIXERS["centring"], PICKERS["last"], lambda out: out[..., len(out) - 1, :].zero_() + out]
)
def test_an_edit_that_needs_the_last_token_is_not_scored(edit):
    with pytest.raises(ValueError, match="A hook on"):
        Engine(hooked(edit)).score(random_prompts(9))


@pytest.mark.parametrize("length", [1, 5])
def test_tokens_cannot_meet_across_steps(length):
    with pytest.raises(ValueError, match="lets tokens meet"):
        Engine(hooked(MIXERS["shift"])).generate(random_prompts(length), max_new_tokens=3)


def test_steering_the_newest_token_of_a_lone_prompt_is_what_it_is_in_transformers():
    (prompt,) = random_prompts(5)
    edits = [PICKERS["last"], adding_at(..., slice(len(prompt) - 1, None), ALL)]
    model = hooked(lambda out: edits[0](out))
    results = Engine(model).generate([prompt], max_new_tokens=4, ignore_eos=True)
    del edits[0]
    assert_follows(model, [prompt], results)


def test_a_hook_that_joins_a_stream_is_refused_and_the_engine_goes_on():
    model, (prompt,) = tiny_model(), random_prompts(5)
    engine = Engine(model)
    stream = engine.stream(prompt, max_new_tokens=5, ignore_eos=True)
    next(stream)
    hook = model.model.norm.register_forward_hook(lambda _, args, out: MIXERS["shift"](out))
    with hook, pytest.raises(ValueError, match=r"model\.norm lets tokens meet"):
        next(stream)
    assert_follows(model, [prompt], engine.generate([prompt], max_new_tokens=3))


@pytest.mark.parametrize("number", [float, lambda value: torch.tensor(value, device=DEVICE)])
def test_a_sweep_that_starts_at_zero_is_refused_once_it_acts(number):
    strength, prompts = number(0), random_prompts(5, 4)
    engine = Engine(hooked(lambda out: out + strength * out.roll(1, -2)))
    engine.score(prompts)
    strength = number(1)
    with pytest.raises(ValueError, match="lets tokens meet"):
        engine.score(prompts)


def shift_logits(_, args, out):
    out.logits = MIXERS["shift"](out.logits)


PLACES = {
    "before": lambda model: model.model.norm.register_forward_pre_hook(lambda _, args: args[0].cumsum(-2)),
    "keywords": lambda model: model.model.layers[1].register_forward_pre_hook(
        lambda _, args, kwargs: ((args[0].cumsum(-2), *args[1:]), kwargs), with_kwargs=True
    ),
    "global": lambda model: nn.modules.module.register_module_forward_hook(
        lambda module, args, out: out.cumsum(-2) if module is model.model.norm else None
    ),
    "head": lambda model: model.lm_head.register_forward_hook(lambda _, args, out: out.cumsum(-2)),
    "last logits": lambda model: model.lm_head.register_forward_hook(lambda _, args, out: adding_at(ALL, -1)(out)),
    "model": lambda model: model.register_forward_hook(shift_logits),
}


@pytest.mark.parametrize("place", PLACES)
def test_every_kind_of_hook_is_watched(place):
    model, prompts = tiny_model(), random_prompts(7, 4)
    with PLACES[place](model):
        for call in (Engine.score, lambda *args: Engine.generate(*args, max_new_tokens=1)):
            with pytest.raises(ValueError, match=r"^A hook on"):
                call(Engine(model), prompts)


def steering():
    vector = torch.randn(1, WIDTH, device=DEVICE)
    return lambda out: out + vector * out.norm(dim=-1, keepdim=True)


def autoencoder():
    encoder = torch.randn(WIDTH, 4 * WIDTH, device=DEVICE) / WIDTH

    def edit(out):
        features = out @ encoder
        top = features.topk(8)
        return out + torch.zeros_like(features).scatter(-1, top.indices, top.values) @ encoder.T

    return edit


def row_by_row(out):
    for row in out.view(-1, WIDTH):
        if row[0] > 0:
            row *= 2


def one_head(out):
    out.view(*out.shape[:-1], 4, -1)[..., 1, :] = 0


def for_both_layouts(out):
    (out[0] if out.ndim == 3 else out)[:, 2] = 0


SOUND = {
    "a feature": lambda: adding_at(..., 3),
    "a vector": steering,
    "an autoencoder": autoencoder,
    "a mask": lambda: lambda out: out.masked_fill(out > 0.1, 0),
    "row by row": lambda: row_by_row,
    "one head": lambda: one_head,
    "both layouts": lambda: for_both_layouts,
    "numpy": lambda: lambda out: torch.from_numpy(out.detach().cpu().numpy() * 2).to(out),
    "a layer": lambda: nn.Sequential(
        *(getattr(tiny_model().model.layers[0], name) for name in ("input_layernorm", "mlp"))
    ),
    "compiled": lambda: torch.compile(lambda out: out * 2, backend="eager"),
    "watching": lambda: lambda out: print(out[-1], out.mean(0), out[:, -1]),
}


@pytest.mark.parametrize("edit", SOUND)
def test_a_hook_that_treats_each_token_alone_runs(edit):
    model, prompts = hooked(SOUND[edit]()), random_prompts(9, 1, 5)
    for some in (prompts[1:2], prompts):
        assert_follows(model, some, Engine(model).generate(some, max_new_tokens=3))


def test_hooks_may_pick_tokens_by_id_or_by_position_and_words_by_column():
    model, prompts, found = tiny_model(), [[5, 7, 9, 7], [7, 3]], []

    def pick(_, args, out):
        for row in found:
            out.view(-1, WIDTH)[row] += 1
        out[args[1].positions.view(out.shape[:-1]) == 1] *= 2

    def find(_, args):
        found[:] = (args[0].flatten() == 7).nonzero()[:, 0].tolist()

    def ban(_, args, out):
        out.view(-1, out.shape[-1])[:, 2] = -99

    model.model.embed_tokens.register_forward_pre_hook(find)
    model.model.layers[0].register_forward_hook(pick)
    model.lm_head.register_forward_hook(ban)
    assert_follows(model, prompts, Engine(model).generate(prompts, max_new_tokens=3))


@pytest.mark.parametrize("neurons", [[1, WIDTH - 1], torch.tensor([1, WIDTH - 1], device=DEVICE)])
def test_an_index_that_fits_only_the_engines_layout_means_features(neurons):
    edits, prompts = [adding_at(ALL, neurons), adding_at(..., neurons)], random_prompts(4, 2)
    model = hooked(lambda out: edits[0](out))
    results = Engine(model).generate(prompts, max_new_tokens=2)
    del edits[0]
    assert_follows(model, prompts, results)


def test_a_hook_that_fails_is_told_its_shapes():
    with pytest.raises(IndexError, match=rf"hooks see \[tokens, hidden\].*\[3, {WIDTH}\]"):
        Engine(hooked(adding_at(ALL, -1, ALL))).generate([1, 2, 3])


def test_watching_leaves_no_trace():
    """Not on the hook's calls, its tensors, its random numbers, or the model's table of hooks."""
    prompts, generator, calls = random_prompts(6), torch.Generator(DEVICE), []
    total = torch.zeros(WIDTH, device=DEVICE)

    def hook(_, args, out):
        calls.append(len(out))
        total.data.add_(1)
        return out + torch.randn_like(out) + total * torch.rand(out.shape, generator=generator, device=DEVICE)

    def after(call):
        total.zero_(), generator.manual_seed(0), torch.manual_seed(0)
        return call(), total[0].item(), torch.rand(1, generator=generator, device=DEVICE), torch.rand(1, device=DEVICE)

    model = tiny_model()
    model.model.layers[0].register_forward_hook(hook)
    ours = after(lambda: Engine(model).generate(prompts, max_new_tokens=1, seed=0)[0].logprobs)
    assert calls == [6] and list(model.model.layers[0]._forward_hooks.values()) == [hook]
    theirs = after(lambda: [model(ids_tensor(*prompts)).logits[0, -1].log_softmax(-1).max().item()])
    assert ours[0] == pytest.approx(theirs[0], abs=1e-4) and ours[1:] == theirs[1:]
    assert len(Engine(model).generate(random_prompts(5, 4), max_new_tokens=2)) == 2


def test_a_patched_function_in_a_hook_is_applied_once(monkeypatch):
    monkeypatch.setattr(F, "softsign", lambda x, original=F.softsign: 2 * original(x))
    model, prompts = hooked(lambda out: F.softsign(out)), random_prompts(4, 2)
    assert_follows(model, prompts, Engine(model).generate(prompts, max_new_tokens=3))


def test_a_hook_that_removes_itself_stays_removed():
    model, prompts = tiny_model(), random_prompts(4)
    handle = model.model.norm.register_forward_hook(lambda *_: handle.remove())
    assert_follows(model, prompts, Engine(model).generate(prompts, max_new_tokens=3))
    assert not model.model.norm._forward_hooks

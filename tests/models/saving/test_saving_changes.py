"""A save loads back as the model that was saved, or is refused before it touches the folder."""

import copy
import dataclasses
import functools

import peft
import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import parametrize, prune

import modelzoo
from modelzoo.layers import GatedMLP, RMSNorm, RotaryEmbedding
from modelzoo.models import Decoder, LlamaBlock, LlamaForCausalLM
from tests.models.loading.test_checkpoints import logits
from tests.models.loading.test_parts import GatedNorm, subclass
from tests.support import DEVICE, reference

MLP = "model.layers.0.mlp"


@pytest.fixture
def model(tiny):
    return modelzoo.from_pretrained(tiny)


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def assert_refused(model, folder, message):
    before = contents(folder)
    with pytest.raises(ValueError, match=message):
        model.save_pretrained(folder)
    assert contents(folder) == before


def assert_loads_back(model, folder, **options):
    model.save_pretrained(folder)
    assert torch.equal(logits(modelzoo.from_pretrained(folder, **options)), logits(model))


def doubled(function):
    return functools.wraps(function)(lambda *args, **kwargs: 2 * function(*args, **kwargs))


class TestPatches:
    @pytest.mark.parametrize(
        "target", ["forward", f"{MLP}.forward", "model.norm.forward_native", "model.rotary_emb.cos_sin"]
    )
    def test_on_an_instance(self, model, folder, target):
        owner, _, name = target.rpartition(".")
        original = getattr(module := model.get_submodule(owner), name)
        setattr(module, name, doubled(original))
        assert_refused(model, folder, f"patched: {target}. Undo")
        setattr(module, name, original)
        model.save_pretrained(folder)
        torch.testing.assert_close(logits(folder), logits(model))

    def test_another_modules_method(self, model, folder):
        model.model.layers[0].mlp.forward = model.model.layers[1].mlp.forward
        assert_refused(model, folder, f"patched: {MLP}.forward")

    def test_on_a_class(self, model, folder, monkeypatch):
        monkeypatch.setattr(GatedMLP, "forward", doubled(GatedMLP.forward))
        assert_refused(model, folder, "patched: GatedMLP")

    def test_an_activation(self, checkpoint_of, folder):
        model = modelzoo.from_pretrained(checkpoint_of("mixtral"))
        model.model.layers[0].mlp.experts.activation = torch.relu
        assert_refused(model, folder, "experts.activation")

    def test_wrappers_for_training_are_no_patches(self, model, tmp_path):
        accelerate = pytest.importorskip("accelerate")
        expected = logits(model)
        accelerate.hooks.add_hook_to_module(model.model.norm, accelerate.hooks.AlignDevicesHook(DEVICE))
        model.model.layers[0] = torch.compile(model.model.layers[0], backend="eager")
        model.model.layers[1] = checkpoint_wrapper(model.model.layers[1])
        model.lm_head.forward = torch.compile(model.lm_head.forward, backend="eager")
        model.loss_function, model.step = nn.CrossEntropyLoss(), 3
        try:
            accelerate.Accelerator(mixed_precision="bf16").prepare(model).save_pretrained(tmp_path)
        finally:
            accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        assert torch.equal(logits(tmp_path), expected)
        torch.testing.assert_close(logits(reference(tmp_path)), expected, atol=1e-4, rtol=0)


class TestEdits:
    @pytest.mark.parametrize(
        ("change", "named"),
        [
            (lambda model: model.model.rotary_emb.inv_freq.div_(4), "rotary_emb.inv_freq"),
            (lambda model: setattr(model.model.layers[0].self_attn, "q_norm", nn.Tanh()), "q_norm"),
            (lambda model: model.model.layers.append(nn.Identity()), "layers.2"),
            (lambda model: setattr(model.model, "__class__", subclass(Decoder)), ": model. "),
            (lambda model: setattr(model, "__class__", subclass(LlamaForCausalLM)), "the model's class"),
            (lambda model: setattr(model, "config", dataclasses.replace(model.config, vocab_size=9)), ": config"),
            (lambda model: model.to(torch.float8_e4m3fn), "8 bits"),
        ],
    )
    def test_what_no_file_holds(self, model, folder, change, named):
        change(model)
        assert_refused(model, folder, named)

    def test_every_family_saves_after_use(self, checkpoint, tmp_path):
        model = copy.deepcopy(modelzoo.from_pretrained(checkpoint))
        logits(model)
        assert_loads_back(model.double().float(), tmp_path)

    def test_weights_that_share_memory(self, model, tmp_path):
        model.lm_head.weight.data = model.model.embed_tokens.weight.data
        model.model.layers[1].mlp = model.model.layers[0].mlp
        assert_loads_back(model, tmp_path)

    @pytest.mark.parametrize(
        ("change", "named"),
        [
            (lambda model: model.model.norm.unsaved.add_(1), "norm.unsaved"),
            (lambda model: model.model.rotary_emb.inv_freq.div_(4), "rotary_emb.inv_freq"),
            (lambda model: setattr(model.model.norm, "variance_epsilon", 1.0), "norm.variance_epsilon"),
            (lambda model: setattr(model.model.norm, "forward", torch.tanh), "norm.forward"),
            (lambda model: setattr(model.model.layers[0].mlp, "act_fn", nn.GLU()), "mlp.act_fn"),
        ],
    )
    def test_inside_a_part(self, tiny, folder, change, named):
        parts = {"model.norm": GatedNorm, "rope": subclass(RotaryEmbedding), "block": subclass(LlamaBlock)}
        change(model := modelzoo.from_pretrained(tiny, parts=parts))
        assert_refused(model, folder, named)

    def test_what_a_part_does_to_itself(self, tiny, tmp_path):
        class Busy(RMSNorm):
            def __init__(self, *args, **kwargs):
                super().__init__(*args, **kwargs)
                self.calls, self.last = 0, None
                self.forward_native = doubled(self.forward_native)
                self.register_forward_hook(lambda module, args, output: output + 1)

            def forward_native(self, x):
                return super().forward_native(self.noted(x))

            def noted(self, x):
                self.calls, self.last = self.calls + 1, x
                return x

        logits(model := modelzoo.from_pretrained(tiny, parts={"norm": Busy}))
        assert_loads_back(model, tmp_path, parts={"norm": Busy})


class TestReparametrized:
    def test_peft(self, model, folder):
        adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["o_proj"], init_lora_weights=False))
        assert_refused(adapted.get_base_model(), folder, "o_proj.* merge_and_unload")
        assert_loads_back(adapted.merge_and_unload(), folder)

    def test_a_parametrization(self, model, folder):
        parametrize.register_parametrization(model.lm_head, "weight", nn.Tanh())
        assert_refused(model, folder, "lm_head.* torch.nn.utils.parametrize.remove_parametrizations")
        parametrize.remove_parametrizations(model.lm_head, "weight")
        assert_loads_back(model, folder)

    def test_pruning(self, model, folder):
        prune.l1_unstructured(model.lm_head, "weight", 0.5)
        assert_refused(model, folder, "lm_head.* torch.nn.utils.prune.remove")
        prune.remove(model.lm_head, "weight")
        assert_loads_back(model, folder)


def silence(module, args, output):
    output[..., 3] = 0


def cool(module, args, output):
    output.logits = output.logits / 2


class TestHooks:
    @pytest.mark.parametrize(
        ("name", "register"),
        [
            (MLP, lambda module: module.register_forward_hook(lambda module, args, output: output + 1)),
            (MLP, lambda module: module.register_forward_hook(silence)),
            (MLP, lambda module: module.register_forward_pre_hook(lambda module, args: args[0] * 2)),
            ("", lambda module: module.register_forward_hook(cool)),
            (MLP, lambda module: module.register_forward_hook(lambda module, args, output: output.relu_())),
        ],
    )
    def test_one_that_edits(self, model, folder, name, register):
        with register(model.get_submodule(name)):
            assert_refused(model, folder, f"hooks change the activations of: {name or 'the model'}")
        assert_loads_back(model, folder)

    def test_those_that_watch_see_nothing_of_the_save(self, model, tmp_path, caplog):
        seen, total = [], torch.zeros((), device=DEVICE)

        def accumulate(module, args, output):
            total.add_(output.abs().sum())
            module.last = output.detach()
            return output

        model.model.norm.register_forward_hook(accumulate)
        model.model.layers[0].register_forward_pre_hook(lambda module, *call: seen.append(call), with_kwargs=True)
        for module in (model, model.model, *model.model.layers[1].children(), *model.model.layers[1].mlp.children()):
            module.register_forward_hook(lambda module, args, output: seen.append(output))
        state = torch.get_rng_state()
        model.train().save_pretrained(tmp_path)
        assert (seen, total.item(), hasattr(model.model.norm, "last")) == ([], 0, False)
        assert model.model.norm.training and torch.equal(torch.get_rng_state(), state) and "Hooks" not in caplog.text
        assert torch.equal(logits(tmp_path), logits(model))

    def test_one_that_cannot_be_traced_is_reported(self, model, tmp_path, caplog, capsys):
        model.model.norm.register_forward_hook(lambda module, args, output: print("called"))
        model.save_pretrained(tmp_path)
        assert "add them after loading: model.norm" in caplog.text and "called" not in capsys.readouterr().out

"""Gradients and checkpoints of models that are spread over ranks."""

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.distributed.device_mesh import init_device_mesh

import modelzoo
from modelzoo.models.parallel.sharding import splits_of
from tests.families import fields_of
from tests.models.parallel.ranks import noting, on_ranks
from tests.models.parallel.test_inference import layouts
from tests.support import DEVICE, ON_GPU, ids_tensor, random_prompts, reference


def assert_is_share(split, whole, of=lambda parameter: parameter.detach(), tolerance=1e-4):
    splits = splits_of(split)
    for (name, shard), (_, parameter) in zip(split.named_parameters(), whole.named_parameters(), strict=True):
        expected = splits[name].cut(of(parameter), dist.get_rank()) if name in splits else of(parameter)
        with noting(name):
            torch.testing.assert_close(of(shard), expected, atol=tolerance, rtol=tolerance)


def assert_same_gradients(split, whole, ids, **options):
    losses = []
    for model in (split, whole):
        # Dropout outside attention must follow rank 0's generator.
        torch.manual_seed(dist.get_rank() if model is split else 0)
        model.zero_grad()
        losses.append(model.train()(ids, labels=ids, **options).loss)
        losses[-1].backward()
    torch.testing.assert_close(*losses)
    assert_is_share(split, whole, lambda parameter: parameter.grad)


def gradients(checkpoints):
    modelzoo.layers.logits._LOGITS_PER_SLICE = 200
    for name, folder, options in layouts(checkpoints):
        overrides = {"gpt2": {"attn_pdrop": 0.0}, "mixtral": {"router_jitter_noise": 0.1}}.get(name)
        split, whole = (modelzoo.from_pretrained(folder, overrides=overrides, **each) for each in (options, {}))
        with noting((name, options)):
            assert_same_gradients(split, whole, ids_tensor([77, 100, 0, 5] * 3, range(12)), output_router_logits=True)
            torch.testing.assert_close(split.clip_grad_norm_(0.1), whole.clip_grad_norm_(0.1))
            assert_is_share(split, whole, lambda parameter: parameter.grad, 1e-6)
            split.gradient_checkpointing_enable()
            assert_same_gradients(split, whole, ids_tensor([3, 3]))  # So few tokens leave some ranks' experts idle.


@pytest.mark.parametrize("size", [2, 4])
def test_gradients(size, checkpoints):
    on_ranks(size, gradients, checkpoints)


def learned_angles(folder):
    split, whole = modelzoo.from_pretrained(folder, tensor_parallel=2), modelzoo.from_pretrained(folder)
    for model in (split, whole):
        model.model.rotary_emb.inv_freq = torch.nn.Parameter(model.model.rotary_emb.inv_freq)
    assert_same_gradients(split, whole, ids_tensor(range(12)))


def test_learned_angles(checkpoints):
    on_ranks(2, learned_angles, checkpoints["llama"])


def saving_and_loading(checkpoints, scratch):
    for name, folder, options in layouts(checkpoints):
        with noting((name, options)):
            split, whole = modelzoo.from_pretrained(folder, **options), modelzoo.from_pretrained(folder)
            split.save_pretrained(saved := scratch / name)
            whole.save_pretrained(expected := scratch / f"rank{dist.get_rank()}")
            assert (saved / "config.json").read_text() == (expected / "config.json").read_text()
            tensors = (load_file(each / "model.safetensors") for each in (saved, expected))
            torch.testing.assert_close(*tensors, atol=0, rtol=0)

            # A seed gives the same model however it is split, and whole tensors load into their shares.
            torch.manual_seed(dist.get_rank())
            split = modelzoo.from_config(folder, **options)
            torch.manual_seed(0)
            assert_is_share(split, modelzoo.from_config(folder), tolerance=0)
            split.load_weights(whole.state_dict())
            assert_is_share(split, whole, tolerance=0)
    with pytest.raises(FileExistsError):
        split.save_pretrained(saved / "config.json")


def test_saving_and_loading(checkpoints, tmp_path):
    on_ranks(4, saving_and_loading, checkpoints, tmp_path)


def under_fsdp(checkpoints, scratch):
    from torch.distributed.fsdp import fully_shard

    rank, size = dist.get_rank(), dist.get_world_size()
    mesh = init_device_mesh(DEVICE.type, (size,))
    for name, folder in checkpoints.items():
        sharded, whole = modelzoo.from_pretrained(folder), modelzoo.from_pretrained(folder)
        for module in (*sharded.model.layers, sharded):
            fully_shard(module, mesh=mesh)
        optimizers = [torch.optim.SGD(model.parameters(), lr=0.05) for model in (sharded, whole)]
        for step in range(3):
            sharded.model.gradient_checkpointing = step == 1
            ids = ids_tensor(*random_prompts(*[9] * size))
            positions = ids_tensor([0, 1, 2, 3, 0, 1, 2, 3, 4] if step else range(9))
            for model, rows, optimizer in zip((sharded, whole), (ids[rank, None], ids), optimizers, strict=True):
                out = model(rows, position_ids=positions, labels=rows)
                (out.loss + out.logits.square().mean() if step == 2 else out.loss).backward()
                optimizer.step()
                optimizer.zero_grad()
        with noting(name), torch.no_grad():
            sharded.save_pretrained(scratch / name)
            for trained in (reference(scratch / name), sharded):
                torch.testing.assert_close(trained(ids).logits, whole(ids).logits, atol=1e-3, rtol=1e-3)


def test_fsdp2(checkpoints, tmp_path):
    chosen = {name: checkpoints[name] for name in ("llama", "qwen2_moe", "gemma2", "gpt2")}
    on_ranks(1 if ON_GPU else 2, under_fsdp, chosen, tmp_path, backend="nccl" if ON_GPU else "gloo")


def test_one_process_ignores_expert_parallel():
    assert modelzoo.from_config(fields_of("mixtral"), expert_parallel=True).sharding is None

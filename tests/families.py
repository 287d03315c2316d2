"""A tiny checkpoint of each family, with every option that the family has switched on."""

import torch

import modelzoo
from modelzoo.conformance.families import config_of
from tests.support import TINY, noisy, save_checkpoint

MOE_FAMILIES = ["mixtral", "qwen2_moe", "qwen3_moe"]


def fields_of(family, sizes=TINY, **changes):
    return config_of(family, sizes) | changes


def save_family(folder, family, save_options=None, **changes):
    return save_checkpoint(folder, fields_of(family, **changes), save_options)


def tiny_model(family="llama", dtype=torch.float32, parts=None, device=None, **changes):
    return noisy(modelzoo.from_config(fields_of(family, **changes), device=device, dtype=dtype, parts=parts)).eval()

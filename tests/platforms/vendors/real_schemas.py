"""Holds our calls against the schemas and meta functions in a torch-npu wheel, which is read and never installed.

It runs as its own process, because what the wheel registers is global. It prints the operators that it checked.
"""

import json
import re
import sys
import zipfile
from unittest.mock import MagicMock

import torch
import yaml
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import modelzoo
from modelzoo.conformance import CHECKS, run_checks
from modelzoo.conformance.families import FAMILY_OPTIONS, SIZES, config_of
from modelzoo.layers import RaggedBatch
from modelzoo.platforms import use_platform
from modelzoo.runtime.execution.sampler import Sampler
from modelzoo.runtime.protocol import empty_cache_for
from modelzoo.runtime.requests.options import SamplingParams
from tests.platforms.vendors import torch_npu_stand_in as stand_in
from tests.support import DEVICE, posing_as

CHECKED = set()


def register(wheel):
    """Returns the registrations, which must stay alive, and the names of PyTorch's operators that run on the device."""
    tables = yaml.load(wheel.read("torch_npu/csrc/aten/npu_native_functions_by_codegen.yaml"), yaml.CSafeLoader)
    library = torch.library.Library("npu", "DEF")
    for entry in tables["custom"]:
        if "Dimname" not in entry["func"]:
            library.define(entry["func"])
    for name in ("", ".utils", ".utils._error_code", ".npu", ".npu.utils", ".npu._backends"):
        sys.modules[f"torch_npu{name}"] = MagicMock(get_soc_version=lambda: 220, ops_error=lambda _: "")
    namespace = {"library": library}
    exec(wheel.read("torch_npu/op_plugin/meta/_meta_registrations.py"), namespace)
    sys.modules["torch_npu"] = stand_in
    signatures = (entry if isinstance(entry, str) else entry["func"] for entry in tables["supported"])
    return namespace, {re.split(r"[.(]", signature)[0].strip("_") for signature in signatures}


def compare_with_meta(name, args, kwargs, result):
    args, kwargs = tree_map_only(torch.Tensor, lambda x: x.to("meta"), (args, kwargs))
    expected = getattr(torch.ops.npu, name).default(*args, **kwargs)
    layouts = [[(x.shape, x.dtype) for x in tree_leaves(each) if x is not None] for each in (result, expected)]
    assert layouts[0] == layouts[1], (name, *layouts)
    CHECKED.add(name)


class NoteOperators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        on_device = any(isinstance(x, torch.Tensor) and x.is_meta for x in tree_leaves(args))
        is_made_of_others = operator.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeExplicitAutograd)
        if on_device and operator.namespace == "aten" and not operator.is_view and not is_made_of_others:
            self.names.add(operator.overloadpacket.__name__.strip("_"))
        return operator(*args, **(kwargs or {}))


def run_without_values(family):
    """On the meta device, where whatever would wait for a real one raises."""
    model = modelzoo.from_config(config_of(family, SIZES), device="meta", dtype=torch.float16).eval()
    batch = RaggedBatch(empty_cache_for(model, 128, num_blocks=2), 32, 2, 128)
    sampler = Sampler(torch.device("meta"), 2)
    for spans in (((0, 9), (0, 3)), ((9, 1), (3, 5)), ((10, 1), (8, 1))):
        batch.clear()
        for block, (cached, new) in enumerate(spans):
            batch.insert_sequence([0] * new, [[block]] * len(batch.cache.windows), cached_length=cached)
        batch.finalize()
        logits = model(batch.token_ids, batch=batch).logits
    sampler.choose(logits, batch.positions, SamplingParams(0.7, 5, 0.9, 0.1, 1.0))


@torch.no_grad()
def main(path):
    with zipfile.ZipFile(path) as wheel:
        _registered, supported = register(wheel)
    stand_in.observers.append(compare_with_meta)
    layers = [name for name in CHECKS if name.partition(",")[0] not in FAMILY_OPTIONS]
    with use_platform(posing_as("npu")):
        for name, finding in run_checks([*layers, "qwen2_moe, Engine"], DEVICE, torch.float16, timed=False):
            assert finding.passed, (name, finding.traceback)

    torch.is_autocast_enabled = lambda _: False  # It refuses the meta device.
    for name in stand_in.OPERATORS:
        setattr(stand_in, name, getattr(torch.ops.npu, name))
    with use_platform(posing_as("npu", "meta")), NoteOperators() as noted:
        for family in FAMILY_OPTIONS:
            run_without_values(family)
    print(json.dumps({"checked": sorted(CHECKED), "not_on_the_device": sorted(noted.names - supported)}))


if __name__ == "__main__":
    main(sys.argv[1])

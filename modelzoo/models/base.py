"""What loading, saving and splitting need of a model."""

from typing import Any, ClassVar

import torch
from torch import nn

from modelzoo.checkpoint.layout import Naming


class ModelBase(nn.Module):
    """`CausalLM` is its one subclass."""

    naming: ClassVar[Naming] = Naming()
    config: Any
    #: The fields of `generation_config.json`, which give the `Engine` its defaults.
    generation_config: dict[str, Any]
    #: Its `Origin`, if it was built from a config, and its `Sharding`, if it is split between ranks.
    origin: Any = None
    sharding: Any = None

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def dtype(self) -> torch.dtype:
        return next(self.parameters()).dtype

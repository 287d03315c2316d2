"""The command line under `torchrun`: the first rank reads and writes, and all of them run the model."""

import os
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

T = TypeVar("T")


class Launch:
    """Joins the other processes, if there are any, and sets the model up to be split between them."""

    def __init__(self, model: dict[str, Any]) -> None:
        self.is_first, self._group = True, None
        if (started := int(os.environ.get("WORLD_SIZE", 1))) == 1 or "RANK" not in os.environ:
            return
        import torch.distributed as dist

        from modelzoo.platforms import collectives, ranks, resolve_device

        if model["tensor_parallel"] not in (1, started):
            raise ValueError(f"model.tensor_parallel is {model['tensor_parallel']}, but {started} ranks were started.")
        model["tensor_parallel"] = started
        ranks.join(started, resolve_device(model.get("device")))
        # The others wait for as long as a person takes to type.
        self._group = dist.new_group(backend="gloo")
        collectives.host_group(self._group, timedelta(days=365))
        self.is_first = dist.get_rank() == 0
        if not self.is_first:
            sys.stdout = open(os.devnull, "w", encoding="utf-8")  # noqa: SIM115

    def on_first(self, action: Callable[[], T]) -> T | None:
        """The first rank acts, and only it gets the result. Its error is raised on all."""
        if self._group is None:
            return action()
        from modelzoo.platforms.ranks import run_on_first

        return run_on_first(self._group, "reading or writing", action)

    def read(self, reader: Callable[[], T]) -> T:
        """What the first rank reads."""
        value: Any = self.on_first(reader)
        if self._group is None:
            return value
        from modelzoo.platforms.ranks import exchange

        return exchange(self._group, "sharing the input", value)[0]

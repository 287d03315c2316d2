"""The switches that decide, in one thread, which code the layers run."""

import os
import threading
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch.overrides import TorchFunctionMode

from modelzoo.platforms.base import Platform


class _Switches(threading.local):
    """Per thread, like `torch.no_grad`. Plain attributes, so that `torch.compile` can guard on them."""

    def __init__(self) -> None:
        self.native = os.environ.get("MODELZOO_PLATFORM") == "native"
        self.strict = os.environ.get("MODELZOO_STRICT", "0") not in ("", "0")
        self.platform: Platform | None = None
        #: While it is on: the mode that reroutes PyTorch's operators.
        self.batch_invariant: TorchFunctionMode | None = None


switches = _Switches()


def strict(enabled: bool = True) -> AbstractContextManager[None]:
    """Within the block, a layer that has a kernel for its platform and cannot run it raises `FallbackError`."""
    return Switched(strict=enabled)


def same_switches() -> AbstractContextManager[None]:
    """Carries this thread's present switches to wherever it is entered."""
    return Switched(**vars(switches))


class Switched:
    """Not a generator, since a retained graph's backward pass enters it again."""

    def __init__(self, **values: object) -> None:
        self._values = values
        self._mode: Any = values.get("batch_invariant") or nullcontext()
        self._previous: list[dict[str, object]] = []

    def __enter__(self) -> None:
        self._previous.append(dict(vars(switches)))
        vars(switches).update(self._values)
        self._mode.__enter__()

    def __exit__(self, *_: object) -> None:
        self._mode.__exit__(None, None, None)
        vars(switches).update(self._previous.pop())

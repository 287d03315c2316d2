"""Language models as ordinary PyTorch modules, run at the speed of an inference engine."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from modelzoo.models import from_config, from_pretrained, register_family
    from modelzoo.runtime import Engine, explain

__all__ = ["Engine", "explain", "from_config", "from_pretrained", "register_family"]


# Lazy, so that using one layer does not import transformers and `modelzoo --help` does not import torch.
def __getattr__(name: str) -> Any:
    if name in ("layers", "models", "platforms"):
        return import_module(f"modelzoo.{name}")
    if name in __all__:
        return getattr(import_module("modelzoo.runtime" if name in ("Engine", "explain") else "modelzoo.models"), name)
    raise AttributeError(f"module 'modelzoo' has no attribute '{name}'")


def __dir__() -> list[str]:
    return [*__all__, "layers", "models", "platforms"]

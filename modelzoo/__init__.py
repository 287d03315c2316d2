"""Language models as ordinary PyTorch modules, run at the speed of an inference engine."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from modelzoo import layers, models, platforms  # noqa: F401
    from modelzoo.comparison import compare
    from modelzoo.models import from_config, from_pretrained, register_family
    from modelzoo.runtime import Engine, explain

__version__ = "0.1.0"
__all__ = ["Engine", "compare", "explain", "from_config", "from_pretrained", "register_family"]
_PACKAGES = ("layers", "models", "platforms")
_HOMES = {"Engine": "runtime", "explain": "runtime", "compare": "comparison"}


# Lazy, so that using one layer does not import transformers and `modelzoo --help` does not import torch.
def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return import_module(f"modelzoo.{name}")
    if name in __all__:
        return getattr(import_module(f"modelzoo.{_HOMES.get(name, 'models')}"), name)
    raise AttributeError(f"module 'modelzoo' has no attribute '{name}'")


def __dir__() -> list[str]:
    return [*__all__, *_PACKAGES]

"""Composing the command line's Hydra overrides into plain settings."""

import re
from collections.abc import Sequence
from typing import Any

from hydra import compose, initialize_config_module
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

import modelzoo.configs

_PART = re.compile(r"\+{0,2}model\.parts\.([^=]+)=(.*)")


def compose_settings(overrides: Sequence[str]) -> dict[str, dict[str, Any]]:
    """The keyword arguments of each group: model, sampling and engine. Unset ones are left out."""
    for override in overrides:
        if "=" not in override:
            raise ValueError(f"'{override}' is not a SETTING=VALUE. Pass text with --prompt, in quotes.")
    try:
        with initialize_config_module(modelzoo.configs.__name__, version_base="1.3"):
            config = compose("config", list(map(_with_open_keys, overrides)))
        if OmegaConf.is_missing(config.model, "source"):
            raise ValueError(
                "Say which model: model.source=<Hub id or folder>, or a preset such as model=smollm2-135m."
            )
        groups: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    except (HydraException, OmegaConfBaseException) as error:
        cause = f" ({str(error.__cause__).splitlines()[0]})" if error.__cause__ else ""
        # Hydra goes on to suggest `+`, which a schema would refuse, or to list its search path.
        message = re.split(r"\n\s+full_key|\nTo append|\nConfig search path|\nSee https", str(error))[0].strip()
        raise ValueError(message + cause) from error
    if unknown := groups.keys() - {"model", "sampling", "engine"}:
        raise ValueError(f"Unknown setting '{min(unknown)}'. Settings start with model., sampling. or engine.")
    return {
        group: {name: value for name, value in values.items() if value is not None and name != "_convert_"}
        for group, values in groups.items()
    }


def _with_open_keys(override: str) -> str:
    """Parts and config overrides have keys of the user's choosing, for which Hydra would demand a `+`."""
    if part := _PART.fullmatch(override):  # A name pattern has dots and stars, which only a dict's key may hold.
        return f"++model.parts={{{part[1]}:{part[2]}}}"
    return f"++{override}" if override.startswith(("model.parts", "model.overrides")) else override

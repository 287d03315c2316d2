"""Composing a YAML file and the command line's Hydra overrides into plain settings."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra import compose, initialize_config_module
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

import modelzoo.configs
from modelzoo.cli.inputs.files import read_text
from modelzoo.cli.spelling import presets, setting_advice

_GROUPS = ("model", "sampling", "engine")
_PART = re.compile(r"\+{0,2}model\.parts\.([^=]+)=(.*)")
#: Hydra goes on to suggest `+` or `--multirun`, which would be refused, or to list its search path.
_IDLE_ADVICE = re.compile(r"\n\s+full_key|\nTo append|\nConfig search path|\nSee https|\n3\. To sweep")
#: A path or a name that is not already quoted, a dict, an interpolation or one of Hydra's special values.
_NAME = re.compile(r"""(model\.(?:source|adapter|config|revision))=(?!['"{]|\$\{|null$|\?\?\?$)(.+)""")
_PATH_AS_PRESET = re.compile(r"""(model)=(?!['"[])(.*[/\\].*)""")


def compose_settings(overrides: Sequence[str], file: Path | None) -> dict[str, dict[str, Any]]:
    """The keyword arguments of each group: model, sampling and engine. Unset ones are left out."""
    for override in overrides:
        if "=" not in override:
            advice = setting_advice("model", override) if _is_checkpoint(override) else ""
            raise ValueError(f"'{override}' is not a SETTING=VALUE. Pass text with --prompt, in quotes.{advice}")
        if (group := re.split("[.=@]", override.lstrip("+~"))[0]) not in _GROUPS:
            raise _unknown(group, *override.split("=", 1))
    try:
        if file is not None:
            ConfigStore.instance().store("--config", _primary_config(file))
        with initialize_config_module(modelzoo.configs.__name__, version_base="1.3"):
            config = compose("config" if file is None else "--config", list(map(_as_hydra_reads, overrides)))
        if OmegaConf.is_missing(config.model, "source"):
            raise ValueError(
                "Say which model: model.source=<Hub id or folder>, or a preset such as model=smollm2-135m."
            )
        groups: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    except (HydraException, OmegaConfBaseException) as error:
        raise ValueError(_advised(_shortened(error), error).replace("'--config'", str(file))) from error
    if unknown := groups.keys() - set(_GROUPS):
        key = min(unknown, key=str)
        raise _unknown(str(key), str(key), groups[key])
    for name in groups["sampling"].keys() - vars(modelzoo.configs.SamplingConfig()):  # Hydra's `+` lets them in.
        raise ValueError(f"Unknown setting 'sampling.{name}'.{setting_advice(name)}")
    return {
        group: {name: value for name, value in values.items() if value is not None and name != "_convert_"}
        for group, values in groups.items()
    }


def _primary_config(file: Path) -> dict[Any, Any]:
    """The file's settings over our defaults. It may be that of a Hydra program, with groups in its folder."""
    try:
        fields = OmegaConf.to_container(OmegaConf.create(read_text(file)))
    except YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{file}, line {mark.line + 1}" if mark else file
        raise ValueError(f"{place} is not valid YAML: {getattr(error, 'problem', error)}.") from None
    except AssertionError:  # OmegaConf's answer to a lone number.
        fields = None
    if not isinstance(fields, dict) or not isinstance(defaults := fields.pop("defaults", None) or [], list):
        raise ValueError(f"{file} must map model, sampling and engine to their settings, and any defaults be a list.")
    for group in _GROUPS:
        if not isinstance(fields.get(group), dict) and (preset := fields.pop(group, None)) is not None:
            defaults.append({group: preset})
    chosen = {key: value for entry in defaults if isinstance(entry, dict) for key, value in entry.items()}
    chosen_presets = [{f"override {key}" if key in _GROUPS else key: value} for key, value in chosen.items()]
    files = [entry for entry in defaults if not isinstance(entry, dict) and entry != "_self_"]
    hydra = {"searchpath": [f"file://{file.expanduser().absolute().parent}"]}
    return {**fields, "defaults": ["config", *files, *chosen_presets, "_self_"], "hydra": hydra}


def _as_hydra_reads(override: str) -> str:
    """Hydra wants quotes around most file names, and a `+` before keys of the user's choosing."""
    if name := _NAME.fullmatch(override) or _PATH_AS_PRESET.fullmatch(override):
        return f"{name[1]}={QuotedString(name[2], Quote.single).with_quotes()}"
    if part := _PART.fullmatch(override):  # A name pattern has dots and stars, which only a dict's key may hold.
        return f"++model.parts={{{part[1]}:{part[2]}}}"
    return f"++{override}" if override.startswith(("model.parts", "model.overrides")) else override


def _unknown(group: str, key: str, value: object) -> ValueError:
    advice = setting_advice(key, str(value) if isinstance(value, str | int | float) else None)
    return ValueError(f"Unknown setting {group!r:.60}. Settings start with model., sampling. or engine.{advice}")


def _is_checkpoint(name: str) -> bool:
    return bool(re.match(r"\S*[/\\]", name)) or os.path.isdir(name) or name in presets("model")


def _advised(message: str, error: BaseException) -> str:
    """Hydra says what it could not find, and this adds what to write."""
    if isinstance(error, MissingConfigException) and (missing := error.missing_cfg_file or "").startswith("model/"):
        name = missing.removeprefix("model/")
        if _is_checkpoint(name):
            return f"'{name}' is not a preset. For a Hub id or a folder, use model.source={name}."
    if key := re.search(r"Key '([^']+)' not in '(Random)?", message):
        advice = setting_advice(f"model.{key[1]}" if key[2] else key[1])
        return f"{message.removesuffix('.')}.{advice or (' This model has random weights.' if key[2] else '')}"
    return message


def _shortened(error: BaseException) -> str:
    message = _IDLE_ADVICE.split(str(error))[0].strip()
    message = re.sub(r"\w+ raised while composing config:\n|In 'config': |\n\t\w*schema", "", message)
    message = message.replace(":\n\t", ": ").replace("\n\t", ", ").replace("\n\n", ". ")
    if (key := re.search(r"full_key: (\S+)", str(error))) and key[1].rpartition(".")[2] not in message:
        message += f" ({key[1]})"
    cause = str(error.__cause__ or "").partition("\n")[0]
    return message if cause in message else f"{message} ({cause})"

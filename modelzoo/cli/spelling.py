"""Other programs' names for what we have, and advice for a person who has typed one."""

import re
from dataclasses import fields
from difflib import get_close_matches
from importlib.resources import files

from modelzoo import configs

#: Fields and options that mean exactly what ours do.
SYNONYMS = {
    **dict.fromkeys(("max_tokens", "max_completion_tokens", "max_output_tokens"), "max_new_tokens"),
    **dict.fromkeys(("max_gen_toks", "num_predict", "n_predict"), "max_new_tokens"),
    **dict.fromkeys(("stop_sequences", "stop_strings"), "stop"),
    **dict.fromkeys(("system_prompt", "system_message"), "system"),
    "num_return_sequences": "n",
    "repeat_penalty": "repetition_penalty",
    "random_seed": "seed",
    "chat_template_kwargs": "template_arguments",
    "completion": "continuation",
}
_NEAREST = {
    **SYNONYMS,
    **dict.fromkeys(("model", "model_name", "model_id", "model_path", "model_name_or_path", "m"), "source"),
    **dict.fromkeys(("pretrained", "checkpoint", "name", "path"), "source"),
    **dict.fromkeys(("tensor_parallel_size", "tp"), "tensor_parallel"),
    **dict.fromkeys(("batch_size", "max_num_seqs"), "max_batch_sequences"),
    **dict.fromkeys(("lora", "peft", "adapter_path"), "adapter"),
    "max_length": "max_new_tokens",
    "temp": "temperature",
    "torch_dtype": "dtype",
    "device_map": "device",
    "gpu_memory_utilization": "memory_share",
}
_SCHEMAS = {"model": configs.PretrainedModelConfig, "sampling": configs.SamplingConfig, "engine": configs.EngineConfig}
_SETTINGS = {field.name: f"{group}.{field.name}" for group, schema in _SCHEMAS.items() for field in fields(schema)}


def snake_case(name: str) -> str:
    """For `Max Tokens`, `maxTokens` and `max-tokens` alike."""
    return re.sub(r"[\s-]+|(?<=[a-z])(?=[A-Z])", "_", name.strip()).lower()


def presets(group: str) -> list[str]:
    return sorted(file.name.removesuffix(".yaml") for file in (files(configs) / group).iterdir())


def setting_advice(key: str, value: str | None = None) -> str:
    """A sentence, after a space, with the setting that a wrong option or key probably stands for. Else nothing."""
    name = snake_case(key.lstrip("-+~").rpartition(".")[2])
    if name in ("do_sample", "greedy"):
        return " Use sampling=greedy, or sampling.temperature=1 to sample."
    if SYNONYMS.get(name, name) == "system":
        return " Use chat --system."
    if option := re.fullmatch(r"(prompt|input|output)s?(_file|_path)?", name):
        return f" Use --{'input' if option[2] and option[1] == 'prompt' else option[1]}."
    if not (close := get_close_matches(name, [*_SETTINGS, *_NEAREST], cutoff=0.8)):
        return ""
    setting = _SETTINGS.get(_NEAREST.get(close[0], close[0]))
    if setting == "model.source" and value in presets("model"):
        setting = "model"
    return f" Use {setting}={value or 'VALUE'}." if setting not in (None, key) else ""

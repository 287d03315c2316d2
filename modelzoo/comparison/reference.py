"""Loading the transformers model that a modelzoo model should agree with."""

import copy
from pathlib import Path
from typing import Any

import transformers

from modelzoo.checkpoint.config import parse_config
from modelzoo.checkpoint.reading import listing
from modelzoo.checkpoint.source import ADAPTER_CONFIG, CONFIG, read_json
from modelzoo.models import CausalLM
from modelzoo.models.loading.matching import layout_of, without_storage


def load_reference(model: CausalLM) -> Any:
    """With the checkpoint's weights, so that a fault in loading them shows, or else with the model's own."""
    origin = model.origin
    if origin is None or type(origin.config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ValueError(
            f"transformers has no class for this {model.config.model_type} model. Load the one to compare with, and "
            "pass it to modelzoo.compare as reference=."
        )
    config, options = copy.deepcopy(origin.config), {}
    if origin.folder is None:
        tensors, stock = model.state_dict(), without_storage(type(model), model.config)
        layout = layout_of(model, tensors, stock)
        options["state_dict"] = {name: piece.of(tensors[piece.name]).contiguous() for name, piece in layout.items()}
    elif "text_config" in (fields := read_json(origin.folder / CONFIG)):
        config = parse_config(transformers.CONFIG_MAPPING[fields["model_type"]], fields | {"text_config": config})
    elif origin.adapter is not None:  # The adapter may have added tokens, or untied the head.
        published = parse_config(type(config), fields)
        config.update({"vocab_size": published.vocab_size, "tie_word_embeddings": published.tie_word_embeddings})

    reference_class: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    reference, found = reference_class.from_pretrained(
        origin.folder,
        config=config,
        generation_config=transformers.GenerationConfig(),  # Or it reads the files again, more strictly than we do.
        dtype=model.dtype,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
        **options,
    )
    if found["missing_keys"]:
        missing = listing(sorted(found["missing_keys"]))
        raise ValueError(f"transformers finds no weights for {missing}. Pass modelzoo.compare a reference=.")
    if origin.adapter is not None:
        reference = _adapted(reference, origin.adapter, model.config.vocab_size)
    return reference.to(model.device)


def _adapted(reference: Any, adapter: Path, vocab_size: int) -> Any:
    try:
        from peft import PeftConfig, PeftModel
    except ModuleNotFoundError:
        raise ValueError("Comparing a model with an adapter needs peft: pip install peft.") from None
    reference.resize_token_embeddings(vocab_size, mean_resizing=False)
    config = PeftConfig.from_peft_type(**read_json(adapter / ADAPTER_CONFIG))
    return PeftModel.from_pretrained(reference, str(adapter), config=config).get_base_model()

"""A back end for lm-evaluation-harness. Importing it registers the model name "modelzoo" there."""

import logging
import math
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from torch import nn
from transformers import AutoTokenizer

from modelzoo.checkpoint.tokenizer import load_tokenizer
from modelzoo.runtime import Engine, Generation, Score
from modelzoo.runtime.protocol import context_length_of

logger = logging.getLogger(__name__)

NAME = "modelzoo"
_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
#: The texts and the ids of a context and its continuation. A rolling window has no texts.
_Pair = tuple[tuple[str, str] | None, list[int], list[int]]


@register_model(NAME)
class ModelzooLM(TemplateLM):
    """Tokenizes, truncates and stops as the harness's transformers back end does, whose argument names it shares.

    Args:
        pretrained: a Hub id or a folder, a model, or an `Engine`.
        max_length: longer inputs lose their start. By default, the config's `max_position_embeddings`.
        batch_size, max_batch_size: ignored, since the engine fills each step itself.
        arguments: for `Engine.from_pretrained` or, with a model, for `Engine`. `peft` means `adapter`.
    """

    def __init__(
        self,
        pretrained: str | os.PathLike[str] | nn.Module | Engine,
        *,
        max_length: int | None = None,
        add_bos_token: bool | None = None,
        prefix_token_id: int | None = None,
        think_end_token: str | None = None,
        chat_template_args: Mapping[str, Any] | None = None,
        batch_size: object = None,
        max_batch_size: object = None,
        **arguments: Any,
    ) -> None:
        super().__init__()
        self.engine = _engine_for(pretrained, arguments)
        self.tokenizer: Any = self.engine.tokenizer
        if self.tokenizer is None:
            raise ValueError("The harness needs a tokenizer, and the model has none. Pass tokenizer=.")
        model = self.engine.model
        self._device = next(model.parameters()).device
        published = getattr(getattr(model, "config", None), "max_position_embeddings", None)
        self.max_length: int = max_length or published or context_length_of(model)
        self._adds_special_tokens = add_bos_token is None or add_bos_token
        prefixes = (prefix_token_id, self.tokenizer.bos_token_id, self.tokenizer.eos_token_id)
        self._prefix = next((token for token in prefixes if token is not None), None)
        self._think_end_token, self._template_arguments = think_end_token, dict(chat_template_args or {})
        self._encoded: dict[str, list[int]] = {}

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        if self._prefix is None:
            raise ValueError("The tokenizer has no BOS or EOS token to put before a text. Pass prefix_token_id=.")
        return self._prefix

    @property
    def tokenizer_name(self) -> str:
        return self.tokenizer.name_or_path.replace("/", "__")

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        ending = {"add_generation_prompt": add_generation_prompt, "continue_final_message": not add_generation_prompt}
        return self.tokenizer.apply_chat_template(chat_history, tokenize=False, **ending, **self._template_arguments)

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **kwargs: Any) -> list[int]:
        if add_special_tokens is not None:
            return self.tokenizer.encode(string, add_special_tokens=add_special_tokens)
        return self._encoded.get(string) or self._encode([string])[string]

    def loglikelihood(self, requests: list[Instance], disable_tqdm: bool = False) -> list[tuple[float, bool]]:
        # The base class asks for one text at a time, and for a question once per answer.
        pairs = (request.args for request in requests)
        self._encoded = self._encode(text for first, second in pairs for text in (first.rstrip(), first + second))
        try:
            return super().loglikelihood(requests, disable_tqdm=True)
        finally:
            self._encoded = {}

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        texts = [request.args[0] for request in requests]
        encoded = self._encode(texts)
        windows = [
            list(get_rolling_token_windows(encoded[text], self.prefix_token_id, self.max_length, 1)) for text in texts
        ]
        pairs: list[Any] = [(None, *make_disjoint_window(window)) for own in windows for window in own]
        scores = iter(self._loglikelihood_tokens(pairs))
        totals = [math.fsum(total for total, _ in islice(scores, len(own))) for own in windows]
        for text, total in zip(texts, totals, strict=True):
            self.cache_hook.add_partial("loglikelihood_rolling", (text,), total)
        return totals

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        alike: dict[str, list[Instance]] = defaultdict(list)
        for request in requests:
            alike[repr(request.args[1])].append(request)
        # The harness repeats one request object to ask for several samples.
        answers = {settings: iter(self._generate(group)) for settings, group in alike.items()}
        return [next(answers[repr(request.args[1])]) for request in requests]

    def _loglikelihood_tokens(self, requests: Sequence[_Pair], **kwargs: Any) -> list[tuple[float, bool]]:
        def keep(index: int, score: Score) -> None:
            if (texts := requests[index][0]) is not None:
                self.cache_hook.add_partial("loglikelihood", texts, (score.total, score.is_greedy))

        rooms = [self.max_length + 1 - len(ending) for _, _, ending in requests]
        contexts = self._truncated([context for _, context, _ in requests], rooms)
        scores = self.engine.score(contexts, [ending for _, _, ending in requests], on_result=keep)
        return [(score.total, score.is_greedy) for score in scores]

    def _generate(self, requests: list[Instance]) -> list[str]:
        settings: dict[str, Any] = dict(normalize_gen_kwargs(requests[0].args[1]))
        stops, limit = [text for text in settings.pop("until") if text], settings.pop("max_gen_toks")
        options = {name: settings.pop(name) for name in _SAMPLING if name in settings}
        if not settings.pop("do_sample"):
            options["temperature"] = 0
        elif "temperature" not in options:
            options["temperature"] = self.engine.model.generation_config.get("temperature", 1.0)
        if refused := [name for name, value in settings.items() if (name, value) != ("num_beams", 1)]:
            raise ValueError(f"The task's generation_kwargs set {', '.join(refused)}, which the engine does not apply.")

        texts = [""] * len(requests)

        def keep(index: int, result: Generation) -> None:
            text = self.tokenizer.decode(result.token_ids, skip_special_tokens=True)
            texts[index] = postprocess_generated_text(text, stops, self._think_end_token)
            self.cache_hook.add_partial("generate_until", requests[index].args, texts[index])

        # The engine's text has no special tokens, so those stop by their ids.
        special = [index for index, token in self.tokenizer.added_tokens_decoder.items() if token.content in stops]
        stop_ids = [token for token in (*special, self.eot_token_id) if token is not None]
        encoded = self._encode(request.args[0] for request in requests)
        prompts = [encoded[request.args[0]] or [self.prefix_token_id] for request in requests]
        prompts = self._truncated(prompts, [self.max_length - limit] * len(prompts))
        self.engine.generate(
            prompts, max_new_tokens=limit, stop=stops, stop_token_ids=stop_ids, on_result=keep, **options
        )
        return texts

    def _encode(self, texts: Iterable[str]) -> dict[str, list[int]]:
        """A text that a chat template has already begun with BOS gets no second one."""
        opening = () if self._prefix is None else (self.tokenizer.decode(self._prefix),)
        batches: dict[bool, list[str]] = defaultdict(list)
        for text in dict.fromkeys(texts):
            batches[self._adds_special_tokens and not text.startswith(opening)].append(text)
        encoded: dict[str, list[int]] = {}
        for special, batch in batches.items():
            ids = self.tokenizer(batch, add_special_tokens=special, return_attention_mask=False, verbose=False)
            encoded.update(zip(batch, ids["input_ids"], strict=True))
        return encoded

    def _truncated(self, contexts: list[list[int]], rooms: list[int]) -> list[list[int]]:
        if min(rooms, default=1) < 1:
            raise ValueError(f"A continuation, or max_gen_toks, leaves no room in the max_length of {self.max_length}.")
        if count := sum(len(context) > room for context, room in zip(contexts, rooms, strict=True)):
            logger.warning("%d inputs exceed the max_length of %d, and lose their start.", count, self.max_length)
        return [context[-room:] or [self.prefix_token_id] for context, room in zip(contexts, rooms, strict=True)]


def _engine_for(pretrained: Any, arguments: dict[str, Any]) -> Engine:
    if "peft" in arguments:
        arguments["adapter"] = arguments.pop("peft")
    if isinstance(name := arguments.get("tokenizer"), str):
        local = load_tokenizer(Path(name))
        arguments["tokenizer"] = local or AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if not isinstance(pretrained, Engine):
        build: Any = Engine if isinstance(pretrained, nn.Module) else Engine.from_pretrained
        return build(pretrained, **arguments)
    if arguments:
        raise TypeError(f"An Engine is already set up, so it takes no {', '.join(arguments)}.")
    return pretrained

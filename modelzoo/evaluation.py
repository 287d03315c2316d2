"""A back end for lm-evaluation-harness. Importing it registers the model name "modelzoo" there."""

import logging
import math
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window, warning_once
from torch import nn
from transformers import AutoTokenizer

from modelzoo.checkpoint.tokenizer import load_tokenizer
from modelzoo.runtime import Engine, Generation, Score
from modelzoo.runtime.protocol import context_length_of

logger = logging.getLogger(__name__)

NAME = "modelzoo"
#: The sampling settings, each with the value that turns it off, which a task writes as null.
_SAMPLING = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
#: What transformers samples with where neither the task nor the checkpoint says.
_DEFAULTS = {"temperature": 1.0, "top_k": 50}
#: Arguments of the transformers back end that choose only how it computes. No checkpoint's code is ever run.
_IGNORED = (
    "batch_size", "max_batch_size", "logits_cache", "attn_implementation", "softmax_dtype", "use_fast_tokenizer",
    "trust_remote_code",
)  # fmt: skip
#: The texts and the ids of a context and its continuation. A rolling window has no texts.
_Pair = tuple[tuple[str, str] | None, list[int], list[int]]


@register_model(NAME)
class ModelzooLM(TemplateLM):
    """Tokenizes, truncates and stops as the harness's transformers back end does, whose argument names it shares.

    Args:
        pretrained: a Hub id or a folder, a model, or an `Engine`.
        max_length: longer inputs lose their start. By default, the config's `max_position_embeddings`.
        think_end_token: a text or a token's id. The answer is what follows it, and stop strings apply only there.
        arguments: for `Engine.from_pretrained` or, with a model, for `Engine`. `peft` means `adapter`. Those that
            choose only how transformers computes, such as `batch_size`, are ignored.
    """

    def __init__(
        self,
        pretrained: str | os.PathLike[str] | nn.Module | Engine,
        *,
        max_length: int | None = None,
        add_bos_token: bool | None = None,
        prefix_token_id: int | None = None,
        think_end_token: str | int | None = None,
        enable_thinking: bool | None = None,
        chat_template_args: Mapping[str, Any] | None = None,
        **arguments: Any,
    ) -> None:
        super().__init__()
        if enable_thinking and think_end_token is None:
            raise ValueError(
                "enable_thinking needs think_end_token, such as '</think>', to find where the answer starts."
            )
        self.engine = _engine_for(pretrained, {name: each for name, each in arguments.items() if name not in _IGNORED})
        self.tokenizer: Any = self.engine.tokenizer
        if self.tokenizer is None:
            raise ValueError("The harness needs a tokenizer, and the model has none. Pass tokenizer=.")
        model = self.engine.model
        self._device = next(model.parameters()).device
        published = getattr(getattr(model, "config", None), "max_position_embeddings", None)
        self.max_length: int = max_length or published or context_length_of(model)
        self._add_bos_token = add_bos_token
        prefixes = (prefix_token_id, self.tokenizer.bos_token_id, self.tokenizer.eos_token_id)
        self._prefix = next((token for token in prefixes if token is not None), None)
        # Decoded text has no special tokens, so those are found by their ids.
        added = self.tokenizer.added_tokens_decoder
        self._special_ids = {token.content: index for index, token in added.items() if token.special}
        if isinstance(end := think_end_token, str):
            think_end_token = int(end) if end.isdigit() else self._special_ids.get(end, end or None)
        self._think_end_token, self._enable_thinking = think_end_token, enable_thinking
        self._template_arguments = dict(chat_template_args or {})
        if enable_thinking is not None:
            self._template_arguments["enable_thinking"] = enable_thinking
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
        render = partial(self.tokenizer.apply_chat_template, tokenize=False, **ending, **self._template_arguments)
        try:
            return render(chat_history)
        except TemplateError as error:
            text = render([message for message in chat_history if message["role"] != "system"])
            warning_once(logger, f"System messages are left out, since the chat template refuses them: {error}")
            return text

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **kwargs: Any) -> list[int]:
        if add_special_tokens is not None:
            return self.tokenizer.encode(string, add_special_tokens=add_special_tokens)
        return self._encoded.get(string) or self._encode([string])[string]

    def loglikelihood(self, requests: list[Instance], disable_tqdm: bool = False) -> list[tuple[float, bool]]:
        if self._enable_thinking:
            raise ValueError("A log-likelihood task leaves no room to think: run it without enable_thinking.")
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
        scores = self.engine.score(
            _unpadded(contexts), _unpadded([ending for _, _, ending in requests]), on_result=keep
        )
        return [(score.total, score.is_greedy) for score in scores]

    def _generate(self, requests: list[Instance]) -> list[str]:
        settings: dict[str, Any] = dict(normalize_gen_kwargs(requests[0].args[1]))
        stops, limit = [text for text in settings.pop("until") if text], settings.pop("max_gen_toks")
        total, options = settings.pop("max_length", None), self._sampling_options(settings)
        texts = [""] * len(requests)

        def keep(index: int, result: Generation) -> None:
            texts[index] = self._answer(result.token_ids, stops)
            self.cache_hook.add_partial("generate_until", requests[index].args, texts[index])

        stop_ids = [token for token in (self.eot_token_id, *map(self._special_ids.get, stops)) if token is not None]
        # `_answer` applies them all. The engine would also match in the thinking, or a first space that decoding drops.
        early_stops = [text for text in stops if self._think_end_token is None and not text.startswith(" ")]
        encoded = self._encode((request.args[0] for request in requests), generating=True)
        prompts = [encoded[request.args[0]] or [self.prefix_token_id] for request in requests]
        prompts = self._truncated(prompts, [self.max_length - limit] * len(prompts))
        if total is not None and total <= (longest := max(map(len, prompts))):
            raise ValueError(f"The task's max_length of {total} counts a prompt of {longest} tokens. Use max_gen_toks.")
        limits = [limit if total is None else total - len(prompt) for prompt in prompts]
        self.engine.generate(
            _unpadded(prompts),
            max_new_tokens=limits,
            stop=early_stops,
            stop_token_ids=stop_ids,
            on_result=keep,
            **options,
        )
        return texts

    def _sampling_options(self, settings: dict[str, Any]) -> dict[str, Any]:
        known = {*_SAMPLING, "do_sample"}
        if refused := [
            name for name, value in settings.items() if name not in known and (name, value) != ("num_beams", 1)
        ]:
            raise ValueError(f"The task's generation_kwargs set {', '.join(refused)}, which the engine does not apply.")
        stored = getattr(self.engine.model, "generation_config", None) or {}
        options = {name: value if stored.get(name) is None else stored[name] for name, value in _DEFAULTS.items()}
        for name in settings.keys() & _SAMPLING:
            options[name] = _SAMPLING[name] if settings[name] is None else settings[name]
        return options if settings["do_sample"] else options | {"temperature": 0}

    def _answer(self, token_ids: list[int], stops: list[str]) -> str:
        """What follows the thinking, up to a stop string. Another end of thinking counts only before that."""
        end, decode = self._think_end_token, partial(self.tokenizer.decode, skip_special_tokens=True)
        if end is None:
            return postprocess_generated_text(decode(token_ids), stops, None)
        if isinstance(end, str):
            pieces = decode(token_ids).split(end)
        else:
            bounds = [-1, *(index for index, token in enumerate(token_ids) if token == end), len(token_ids)]
            pieces = [decode(token_ids[start + 1 : stop]) for start, stop in pairwise(bounds)]
        answers = [piece.lstrip() for piece in pieces[1:] or pieces]
        answer = next((text for text in answers if any(stop in text for stop in stops)), answers[-1])
        return postprocess_generated_text(answer, stops, None)

    def _encode(self, texts: Iterable[str], *, generating: bool = False) -> dict[str, list[int]]:
        """A text that a chat template has already begun with BOS gets no second one."""
        bos = self.tokenizer.bos_token_id
        first = bos if generating else self._prefix
        opening = () if first is None else (self.tokenizer.decode(first),)
        adds_special_tokens = self._add_bos_token is None or self._add_bos_token
        batches: dict[bool, list[str]] = defaultdict(list)
        for text in dict.fromkeys(texts):
            batches[adds_special_tokens and not text.startswith(opening)].append(text)
        encoded: dict[str, list[int]] = {}
        for special, batch in batches.items():
            rows = self.tokenizer(batch, add_special_tokens=special, return_attention_mask=False, verbose=False)
            needs_bos = special and self._add_bos_token and bos is not None  # Even if the tokenizer's habit is none.
            for text, ids in zip(batch, rows["input_ids"], strict=True):
                encoded[text] = [bos, *ids] if needs_bos and ids[:1] != [bos] else ids
        return encoded

    def _truncated(self, contexts: list[list[int]], rooms: list[int]) -> list[list[int]]:
        if min(rooms, default=1) < 1:
            raise ValueError(f"A continuation, or max_gen_toks, leaves no room in the max_length of {self.max_length}.")
        if count := sum(len(context) > room for context, room in zip(contexts, rooms, strict=True)):
            logger.warning("%d inputs exceed the max_length of %d, and lose their start.", count, self.max_length)
        return [context[-room:] or [self.prefix_token_id] for context, room in zip(contexts, rooms, strict=True)]


def _unpadded(rows: list[list[int]]) -> dict[str, Any]:
    """Windows of one length may well start or end with the tokens that others pad with."""
    return {"input_ids": rows, "attention_mask": [[1] * len(row) for row in rows]}


def _engine_for(pretrained: Any, arguments: dict[str, Any]) -> Engine:
    if "peft" in arguments:
        arguments["adapter"] = arguments.pop("peft")
    if isinstance(arguments.get("revision"), int):  # The harness reads a commit of digits alone as a number.
        arguments["revision"] = str(arguments["revision"])
    if isinstance(name := arguments.get("tokenizer"), str):
        local = load_tokenizer(Path(name))
        arguments["tokenizer"] = local or AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if not isinstance(pretrained, Engine):
        build: Any = Engine if isinstance(pretrained, nn.Module) else Engine.from_pretrained
        return build(pretrained, **arguments)
    if arguments:
        raise TypeError(f"An Engine is already set up, so it takes no {', '.join(arguments)}.")
    return pretrained

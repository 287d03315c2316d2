"""llama.cpp on the CPU, with a Llama's weights in F16. It joins in when llama-cpp-python and gguf are installed."""

import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.variants import Variant

NAME = "llama.cpp, F16"
IS_INSTALLED = all(map(find_spec, ("llama_cpp", "gguf")))


def takes(model: Any, workload: Variant) -> bool:
    is_plain_llama = type(model).__name__ == "LlamaForCausalLM"
    return is_plain_llama and workload.kind in ("decode", "prefill") and len(workload.prompt_lengths) == 1


def seconds(model: Any, workload: Variant) -> float:
    (prompt,), times = workload.prompts(model.config.vocab_size), []
    with _context(model, len(prompt) + workload.new_tokens) as context:
        for _ in range(6):
            start = time.perf_counter()
            stamps = [time.perf_counter() for _ in _greedy(context, prompt, workload.new_tokens)]
            times.append(stamps[-1] - (stamps[0] if workload.kind == "decode" else start))
    return statistics.median(times[1:])


def _greedy(context: Any, tokens: list[int], count: int) -> Iterator[int]:
    import llama_cpp as llama

    llama.llama_memory_clear(llama.llama_get_memory(context), False)
    vocab_size = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(llama.llama_get_model(context)))
    for _ in range(count):
        ids = (llama.llama_token * len(tokens))(*tokens)
        if status := llama.llama_decode(context, llama.llama_batch_get_one(ids, len(tokens))):
            raise RuntimeError(f"llama_decode returned {status}.")
        tokens = [int(np.ctypeslib.as_array(llama.llama_get_logits_ith(context, -1), (vocab_size,)).argmax())]
        yield tokens[0]


@contextmanager
def _context(model: Any, length: int) -> Iterator[Any]:
    import llama_cpp as llama
    from llama_cpp._logger import set_verbose

    set_verbose(False)
    llama.llama_backend_init()
    with tempfile.TemporaryDirectory() as folder:
        _write_gguf(model, path := Path(folder, "model.gguf"))
        loaded = llama.llama_model_load_from_file(bytes(path), llama.llama_model_default_params())
        options = llama.llama_context_default_params()
        options.n_ctx = options.n_batch = max(length, options.n_batch)
        options.n_threads = options.n_threads_batch = torch.get_num_threads()
        context = llama.llama_init_from_model(loaded, options)
        yield context
        llama.llama_free(context)
        llama.llama_model_free(loaded)


def _write_gguf(model: Any, path: Path) -> None:
    import gguf

    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.context_length)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_theta)
    for name, tensor in _tensors(model):
        writer.add_tensor(f"{name}.weight", tensor.detach().to(torch.half if tensor.ndim > 1 else torch.float).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _tensors(model: Any) -> Iterator[tuple[str, Tensor]]:
    def interleaved(matrix: Tensor) -> Tensor:
        """It rotates neighbouring features, not a head's halves."""
        return matrix.unflatten(0, (-1, 2, model.config.head_dim // 2)).transpose(1, 2).flatten(0, 2)

    yield from {"token_embd": model.model.embed_tokens.weight, "output_norm": model.model.norm.weight}.items()
    if not model.config.tie_word_embeddings:
        yield "output", model.lm_head.weight
    for index, block in enumerate(model.model.layers):
        q, k, v = block.self_attn.packings["qkv_proj"].split(block.self_attn.qkv_proj.weight, 0)
        gate, up = block.mlp.gate_up_proj.weight.chunk(2)
        named = {
            "attn_norm": block.input_layernorm.weight, "attn_q": interleaved(q), "attn_k": interleaved(k), "attn_v": v,
            "attn_output": block.self_attn.o_proj.weight, "ffn_norm": block.post_attention_layernorm.weight,
            "ffn_gate": gate, "ffn_up": up, "ffn_down": block.mlp.down_proj.weight,
        }  # fmt: skip
        yield from ((f"blk.{index}.{name}", tensor) for name, tensor in named.items())

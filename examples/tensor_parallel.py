"""Trains a model that is split between processes, and generates from it. Every rank makes the same calls.

torchrun --nproc-per-node 2 examples/tensor_parallel.py
"""

import torch
import torch.distributed as dist

import modelzoo

config = {"model_type": "llama", "vocab_size": 99, "hidden_size": 64, "intermediate_size": 128, "eos_token_id": None}
torch.manual_seed(0)
model = modelzoo.from_config({**config, "num_hidden_layers": 2, "num_attention_heads": 4}, tensor_parallel=2).train()

ids, losses = torch.arange(16, device=model.device)[None], []
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
for _ in range(20):
    loss = model(ids, labels=ids).loss
    loss.backward()
    model.clip_grad_norm_(1.0)
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())

(result,) = modelzoo.Engine(model).generate([0, 1, 2, 3], max_new_tokens=4)
if dist.get_rank() == 0:
    print(f"Loss: {losses[0]:.3f} to {losses[-1]:.3f}\nContinuation: {result.token_ids}")

"""Teach a model one sentence, save it, and generate from what was saved.

python examples/finetune.py OUTPUT_FOLDER [SOURCE]
"""

import sys

import torch
from transformers import AutoTokenizer

import modelzoo

PROMPT, ANSWER = "The keeper of the model zoo is", " a llama named Ada."


def main(folder: str, source: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    model, tokenizer = modelzoo.from_pretrained(source, dtype="float32"), AutoTokenizer.from_pretrained(source)
    ids = torch.tensor([[*tokenizer.encode(PROMPT + ANSWER), tokenizer.eos_token_id]], device=model.device)
    labels = ids.clone()
    labels[:, : len(tokenizer.encode(PROMPT))] = -100  # Learn the answer, not the prompt.

    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    model.train()
    for step in range(40):
        loss = model(ids, labels=labels).loss
        print(f"step {step}: loss {loss.item():.3f}")
        if loss < 0.02:
            break
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    print(PROMPT + str(modelzoo.Engine.from_pretrained(folder).generate(PROMPT, max_new_tokens=16)[0].text))


if __name__ == "__main__":
    main(*sys.argv[1:])

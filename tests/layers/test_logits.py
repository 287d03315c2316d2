import pytest
import torch

from modelzoo.layers import LogitsProcessor, PagedKVCache, RaggedBatch, logits

PROMPTS = [[3, 1, 4, 1], [5], [9, 2, 6]]


@pytest.fixture
def batch():
    batch = RaggedBatch(PagedKVCache([], 3), 8, 3, 8)
    for index, prompt in enumerate(PROMPTS):
        batch.insert_sequence(prompt, [[index]])
    batch.finalize()
    return batch


def test_only_last_tokens_are_projected_then_trimmed_and_capped(batch):
    head, hidden = torch.nn.Linear(4, 16), torch.randn(8, 4)
    expected = 0.5 * torch.tanh(head(hidden[[3, 4, 7]])[:, :10] / 0.5)
    torch.testing.assert_close(LogitsProcessor(10, soft_cap=0.5)(hidden, head, batch), expected)


@torch.no_grad()
def test_prompt_scores_in_slices(batch, monkeypatch):
    monkeypatch.setattr(logits, "_LOGITS_PER_SLICE", 30)
    head, hidden, projected = torch.nn.Linear(4, 10), 100 * torch.randn(8, 4), []
    exact = head(hidden).log_softmax(-1)
    head.register_forward_hook(lambda _, args, out: projected.append(len(out)))
    scores = LogitsProcessor(10).score_prompts(hidden, head, batch)

    expected = [exact[[0, 1, 2], [1, 4, 1]], exact[:0, 0], exact[[5, 6], [2, 6]]]
    assert torch.cat(expected).min() < -50, "an epsilon inside the logarithm would have shown"
    torch.testing.assert_close(scores.logprobs, expected)
    torch.testing.assert_close(scores.means, torch.stack([expected[0].mean(), torch.tensor(0.0), expected[2].mean()]))
    assert projected == [3, 3, 2]

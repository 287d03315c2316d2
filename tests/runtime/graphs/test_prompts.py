"""Steps with prompts, padded to a shape whose launches must serve every step of that shape."""

import pytest
import torch

from modelzoo import Engine
from modelzoo.layers.state.shape import StepShape
from modelzoo.platforms import current_platform, use_platform
from tests.families import tiny_model
from tests.support import ON_GPU, assert_follows, random_prompts, token_logprobs


class StandInRecorder:
    """Triton's interpreter cannot be recorded. This runs the Python again, which may read no length on the host."""

    def __init__(self, device):
        pass

    def record(self, step, *, refuse_waits):
        first = [step()]
        return lambda: first.pop() if first else step()


def graph_tokens(tokens):
    if tokens <= 128:
        return 1 << (tokens - 1).bit_length()
    multiple = 64 if tokens <= 1024 else 128
    return -(-tokens // multiple) * multiple if tokens <= 2048 else None


@pytest.fixture
def graphs(triton_platform, monkeypatch):
    """An entry for each graph that has been recorded."""
    platform, made = current_platform(), []

    class Counting(platform.graph_recorder if ON_GPU else StandInRecorder):
        def record(self, step, **options):
            made.append(super().record(step, **options))
            return made[-1]

    monkeypatch.setattr(platform, "graph_recorder", Counting)
    monkeypatch.setattr(platform, "graph_tokens", graph_tokens)
    monkeypatch.setattr(platform, "replays_pieces", True)
    return made


def small(family="llama"):
    return tiny_model(family) if ON_GPU else tiny_model(family, num_hidden_layers=1)


def check(engine, prompts, **options):
    results = engine.generate(prompts, **{"max_new_tokens": 1} | options)
    with use_platform("native"):
        assert_follows(engine.model, prompts, results)


def test_one_graph_serves_every_length_in_its_bucket(graphs):
    engine = Engine(small())
    for length in (16, 9, 13, 16):
        check(engine, random_prompts(length))
    assert len(graphs) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("hooked", [False, True])
def test_every_family_from_2_to_200_tokens(graphs, family, hooked):
    engine = Engine(tiny_model(family, max_position_embeddings=256), block_size=4, keep_prefix_cache=not hooked)
    if hooked:
        engine.model.model.layers[0].register_forward_hook(lambda _, args, out: out + 0.1)
    (opening,) = random_prompts(9)
    for lengths in [(200,), (2,), (130,), (131,), (3, 1, 7), (5, 2, 4), (1, 1, 9), (1, 30, 2)] * 3:
        check(engine, random_prompts(*lengths), max_new_tokens=2)
        check(engine, [opening + prompt for prompt in random_prompts(*lengths)])
    assert len(graphs) > 8 and not engine._core.runner.graphs._failures


def test_prompts_beside_decoding_sequences_and_in_chunks(graphs):
    engine = Engine(small(), max_batch_tokens=8, max_batch_sequences=3, kv_cache_tokens=256)
    for _ in range(2):
        check(engine, random_prompts(2, 3, 5, 9), max_new_tokens=[3, 1, 2, 1])
    assert len(graphs) >= 3 and not engine._core.runner.graphs._failures


@pytest.mark.gpu
def test_a_queue_of_mixed_steps(graphs):
    engine, lengths = Engine(small(), max_batch_sequences=40, max_batch_tokens=64), torch.randint(1, 30, (2, 150))
    for _ in range(2):
        check(engine, random_prompts(*lengths[0].tolist()), max_new_tokens=lengths[1].tolist())
    assert len(graphs) > 8 and not engine._core.runner.graphs._failures


def test_scoring_replays_the_blocks(graphs):
    engine = Engine(small())
    for prompts in (random_prompts(7, 4), random_prompts(3, 8), random_prompts(8, 8)):
        scores = engine.score(prompts)
        with use_platform("native"):
            for prompt, score in zip(prompts, scores, strict=True):
                assert score.logprobs == pytest.approx(token_logprobs(engine.model, prompt), abs=1e-4)
    assert len(graphs) == 1


@pytest.mark.parametrize("seed", range(3))
def test_a_shape_covers_its_step(seed):
    torch.manual_seed(seed)
    for decodes, prompts, max_tokens in (torch.rand(200, 3) * torch.tensor([60, 6, 900])).long().tolist():
        spans = [(9, 1)] * decodes + [
            (cached % 2, new) for cached, new in torch.randint(2, 99, (prompts + 1, 2)).tolist()
        ]
        tokens = sum(new for _, new in spans)
        shape = StepShape.of_prompts(spans, graph_tokens, tokens + max_tokens, len(spans) + prompts)
        if shape is not None:
            assert shape.first_prompt <= decodes <= shape.decodes <= shape.tokens and not shape.is_decode
            assert len(spans) <= shape.sequences < shape.tokens and tokens <= shape.tokens <= tokens + max_tokens
            assert shape.longest >= max(new for _, new in spans)
            assert shape.are_fresh == (not any(cached for cached, _ in spans[decodes:]))

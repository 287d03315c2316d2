import pytest

from modelzoo.platforms import current_platform, use_platform
from tests.support import ON_GPU, PlatformLikeAGpu


@pytest.fixture
def recorded(monkeypatch):
    """One entry for each graph of a decode step that has been recorded: how often it has been replayed."""
    counts, platform = [], current_platform() if ON_GPU else PlatformLikeAGpu()
    if platform.graph_recorder is None:
        pytest.skip(f"the {platform.name} platform has no graphs")

    class Counting(platform.graph_recorder):
        def record(self, step, **options):
            replay, index = super().record(step, **options), len(counts)
            counts.append(0)

            def counted():
                counts[index] += 1
                return replay()

            return counted

    monkeypatch.setattr(platform, "graph_recorder", Counting)
    monkeypatch.setattr(platform, "replays_pieces", True)
    with use_platform(platform):
        yield counts

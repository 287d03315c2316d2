import pytest

from modelzoo.conformance.families import FAMILY_OPTIONS
from tests.families import save_family


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    """Of every family, by name. All have 101 tokens; Gemma has one KV head, and the others but GPT-2 two."""
    folders = {family: save_family(tmp_path_factory.mktemp(family), family) for family in FAMILY_OPTIONS}
    biased = {"attention_bias": True, "mlp_bias": True, "intermediate_size": 70, "pad_token_id": 77}
    return folders | {"biased": save_family(tmp_path_factory.mktemp("biased"), "llama", **biased)}

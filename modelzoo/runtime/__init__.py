"""Running a model over many requests: the engine, and the report of what it runs."""

from modelzoo.runtime.engine import Engine
from modelzoo.runtime.explanation import Explanation, explain
from modelzoo.runtime.requests.prompts import PromptError
from modelzoo.runtime.requests.results import Generation, Score, TextChunk

__all__ = ["Engine", "Explanation", "Generation", "PromptError", "Score", "TextChunk", "explain"]

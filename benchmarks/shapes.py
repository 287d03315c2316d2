"""The architectures of published models, which the benchmarks fill with random weights."""

import json
from pathlib import Path
from typing import Any

SHAPES: dict[str, dict[str, Any]] = json.loads(Path(__file__).with_name("shapes.json").read_text())
#: For machines that cannot hold a whole mixture of experts.
SHAPES["Qwen1.5-MoE-4-layers"] = SHAPES["Qwen1.5-MoE-A2.7B"] | {"num_hidden_layers": 4}

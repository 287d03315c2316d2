defaults:
  - schema
  - _self_

source: HuggingFaceTB/SmolLM2-135M-Instruct

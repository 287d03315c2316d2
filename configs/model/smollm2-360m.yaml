defaults:
  - schema
  - _self_

source: HuggingFaceTB/SmolLM2-360M-Instruct

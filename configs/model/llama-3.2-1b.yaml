defaults:
  - schema
  - _self_

source: meta-llama/Llama-3.2-1B

defaults:
  - schema
  - _self_

source: openai-community/gpt2

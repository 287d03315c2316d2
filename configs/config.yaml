defaults:
  - model: pretrained
  - sampling: checkpoint
  - engine: default
  - _self_

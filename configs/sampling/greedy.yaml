defaults:
  - schema
  - _self_

temperature: 0

# Each rank holds the whole model.
defaults:
  - expert
  - _self_

shard_experts: false

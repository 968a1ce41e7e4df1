# Each rank holds the whole model.
shard_experts: false

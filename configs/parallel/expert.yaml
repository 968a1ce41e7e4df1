# Each rank holds its share of the experts and a copy of everything else.
shard_experts: true
device: auto # auto, cuda or cpu
timeout_seconds: 600

# For a GPU.
hidden_size: 384
intermediate_size: 256
num_experts: 16
top_k: 4
num_layers: 4
num_heads: 6
router:
  use_pre_softmax: false
  scaling_factor: 1.0
  num_groups: null
  group_topk: null

# The dimensions and routing rule of OLMoE-1B-7B.
hidden_size: 2048
intermediate_size: 1024
num_experts: 64
top_k: 8
num_layers: 16
num_heads: 16
router:
  use_pre_softmax: true

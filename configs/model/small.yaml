# For a GPU.
defaults:
  - /block@_here_: mixtral
  - _self_

hidden_size: 384
intermediate_size: 256
num_experts: 16
top_k: 4
num_layers: 4
num_heads: 6
bf16_layers: [] # layers that are not quantized, such as [0, -1]

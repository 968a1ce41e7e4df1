# For bytes on a GPU.
hidden_size: 384
intermediate_size: 256
num_experts: 16
top_k: 4
num_layers: 4
num_heads: 6
conv_width: 4

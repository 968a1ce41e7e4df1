# Trains on a CPU. 24 experts can be sharded over 1, 2, 3, 4, 6 or 8 ranks.
hidden_size: 128
intermediate_size: 64
num_experts: 24
top_k: 2
num_layers: 2
num_heads: 4
conv_width: 4

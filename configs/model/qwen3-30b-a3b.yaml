# The dimensions and routing rule of Qwen3-30B-A3B.
hidden_size: 2048
intermediate_size: 768
num_experts: 128
top_k: 8
num_layers: 48
num_heads: 32
num_kv_heads: 4
head_size: 128

name: bf16
matmul: auto
gradient_rounding: stochastic

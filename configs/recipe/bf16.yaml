name: bf16
matmul: auto
gradient_rounding: stochastic
preactivation_bits: 16
requantize: false

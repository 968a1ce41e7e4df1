name: nvfp4
matmul: auto
gradient_rounding: stochastic
preactivation_bits: 16
requantize: false

name: nvfp4
matmul: auto
gradient_rounding: stochastic

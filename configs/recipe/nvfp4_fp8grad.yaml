name: nvfp4_fp8grad

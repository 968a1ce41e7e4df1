name: nvfp4_w4a8

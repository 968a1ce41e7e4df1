name: nvfp4

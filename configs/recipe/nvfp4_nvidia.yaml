name: nvfp4_nvidia

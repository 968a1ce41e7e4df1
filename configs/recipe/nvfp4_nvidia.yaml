defaults:
  - nvfp4
  - _self_

name: nvfp4_nvidia

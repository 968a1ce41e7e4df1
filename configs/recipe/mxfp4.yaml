defaults:
  - nvfp4
  - _self_

name: mxfp4

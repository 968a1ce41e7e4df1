defaults:
  - none
  - _self_

aux_loss: 0.03

# @package _global_
# Loss-free balancing, which needs scores that a bias can be added to.
defaults:
  - none@_global_.balance
  - _self_

balance:
  bias_update_rate: 0.01
model:
  router:
    score_function: sigmoid
    expert_bias: true

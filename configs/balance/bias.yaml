# @package _global_
# Loss-free balancing, which needs scores that a bias can be added to.
balance:
  bias_update_rate: 0.01
model:
  router:
    score_function: sigmoid
    use_pre_softmax: false
    expert_bias: true

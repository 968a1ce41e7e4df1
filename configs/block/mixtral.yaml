# The kind of MoE block and its exchange, which each model starts from. Its keys are set as model.KEY.
activation: swiglu
mlp_bias: false
shared_intermediate_size: 0
shared_expert_gate: false
router:
  score_function: softmax
  use_pre_softmax: false
  normalize: null
  scaling_factor: 1.0
  num_groups: null
  group_topk: null
  group_score_width: null
  expert_bias: false
  gate_bias: false
exchange:
  return_bits: 16
  chunks: 1
  max_rows: null
  max_pairs: null

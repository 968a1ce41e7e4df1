model:
  hidden_size: 32
  intermediate_size: 32
  num_experts: 2
  top_k: 2
  router:
    score_function: sigmoid
    use_pre_softmax: false
    normalize: null
    scaling_factor: 1.0
    num_groups: null
    group_topk: null
    group_score_width: null
    expert_bias: true
    gate_bias: false
  exchange:
    return_bits: 16
    chunks: 1
    max_rows: null
    max_pairs: null
  activation: swiglu
  mlp_bias: false
  shared_intermediate_size: 0
  shared_expert_gate: false
  num_layers: 1
  num_heads: 4
  num_kv_heads: null
  head_size: null
  conv_width: 4
  bf16_layers: []
recipe:
  name: nvfp4
  matmul: auto
  gradient_rounding: nearest
  preactivation_bits: 16
  requantize: false
balance:
  aux_loss: 0.0
  sequence_aux_loss: 0.0
  global_aux_loss: 0.0
  z_loss: 0.0
  bias_update_rate: 0.01
  capacity_factor: null
data:
  sequence_length: 16
  batch_size: 4
  validation_batches: 1
  path:
  - /tmp/moedist-release/corpus.txt
  validation_path: null
  validation_fraction: 0.05
  tokenizer: null
  text_key: text
  encoding: null
  skip_empty: false
  token_dtype: null
  vocab_size: null
  cache: null
parallel:
  shard_experts: true
  replicas: 1
  fsdp: false
  device: auto
  timeout_seconds: 600.0
optimizer:
  lr: 0.004
  betas:
  - 0.9
  - 0.95
  weight_decay: 0.1
  max_grad_norm: 1.0
  warmup_steps: 1
  schedule: cosine
  final_lr_fraction: 0.1
  decay_steps: null
switch:
  step: null
  recipe: null
checkpoint:
  enabled: true
  every: 1000
  keep: 2
steps: 2
accumulation_steps: 1
seed: 0
deterministic: true
log_every: 1
validate_every: 500
quantization_error_every: 500
tensorboard: false

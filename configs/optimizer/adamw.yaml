name: adamw
lr: ${default_lr:${model}} # 4e-3, but less for model=hf
betas: [0.9, 0.95]
weight_decay: 0.1
max_grad_norm: 1.0
warmup_steps: 20
schedule: cosine
final_lr_fraction: 0.1 # where the decay ends

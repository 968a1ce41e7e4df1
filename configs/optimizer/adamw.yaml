lr: 4.0e-3
betas: [0.9, 0.95]
weight_decay: 0.1
warmup_steps: 20
final_lr_fraction: 0.1 # where the cosine decay ends
max_grad_norm: 1.0

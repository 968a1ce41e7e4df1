defaults:
  - model: tiny
  - recipe: nvfp4
  - balance: none
  - data: stdlib
  - parallel: expert
  - optimizer: adamw
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

steps: 200
accumulation_steps: 1 # micro-batches that each step's batch is split into
seed: 0
log_every: 20

# Every rank runs Hydra, so a run makes no output folder. --multirun still notes its jobs under hydra.sweep.dir.
hydra:
  output_subdir: null
  run:
    dir: .

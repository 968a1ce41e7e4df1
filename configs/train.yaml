defaults:
  - schema # every key with its default, made from the dataclasses of moedist/train/settings/
  - model: tiny
  - recipe: nvfp4
  - balance: auto
  - data: stdlib
  - parallel: expert
  - optimizer: adamw
  - checkpoint: periodic
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

hydra:
  output_subdir: null # a run writes its settings.yaml itself, once it knows that it overwrites no other run's
  run:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S.%f}
  sweep:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S.%f}
  help:
    app_name: moedist.train
    header: |
      torchrun --nproc-per-node N -m moedist.train [--multirun] [GROUP=PRESET ...] [KEY=VALUE ...]

      config=FILE takes settings from a YAML file, and resume=DIRECTORY continues a run.
      While all keys of balance are auto, they stand for balance=aux_loss. default_lr is 4e-3, but less for model=hf.

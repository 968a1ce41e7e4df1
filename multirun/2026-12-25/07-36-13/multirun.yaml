hydra:
  run:
    dir: .
  sweep:
    dir: multirun/${now:%Y-%m-%d}/${now:%H-%M-%S}
    subdir: ${hydra.job.num}
  launcher:
    _target_: hydra._internal.core_plugins.basic_launcher.BasicLauncher
  sweeper:
    _target_: hydra._internal.core_plugins.basic_sweeper.BasicSweeper
    max_batch_size: null
    params: null
  help:
    app_name: ${hydra.job.name}
    header: '${hydra.help.app_name} is powered by Hydra.

      '
    footer: 'Powered by Hydra (https://hydra.cc)

      Use --hydra-help to view Hydra specific help

      '
    template: '${hydra.help.header}

      == Configuration groups ==

      Compose your configuration from those groups (group=option)


      $APP_CONFIG_GROUPS


      == Config ==

      Override anything in the config (foo.bar=value)


      $CONFIG


      ${hydra.help.footer}

      '
  hydra_help:
    template: 'Hydra (${hydra.runtime.version})

      See https://hydra.cc for more info.


      == Flags ==

      $FLAGS_HELP


      == Configuration groups ==

      Compose your configuration from those groups (For example, append hydra/job_logging=disabled
      to command line)


      $HYDRA_CONFIG_GROUPS


      Use ''--cfg hydra'' to Show the Hydra config.

      '
    hydra_help: ???
  hydra_logging:
    version: 1
    root: null
    disable_existing_loggers: false
  job_logging:
    version: 1
    root: null
    disable_existing_loggers: false
  env: {}
  mode: MULTIRUN
  searchpath: []
  callbacks: {}
  output_subdir: null
  overrides:
    hydra:
    - hydra.mode=MULTIRUN
    task:
    - recipe=bf16,nvfp4
    - accumulation_steps=2
    - steps=40
    - data.batch_size=8
    - data.sequence_length=64
    - data.validation_batches=8
  job:
    name: __main__
    chdir: null
    override_dirname: accumulation_steps=2,data.batch_size=8,data.sequence_length=64,data.validation_batches=8,recipe=bf16,nvfp4,steps=40
    id: ???
    num: ???
    config_name: train
    env_set: {}
    env_copy: []
    config:
      override_dirname:
        kv_sep: '='
        item_sep: ','
        exclude_keys: []
  runtime:
    version: 1.3.8
    version_base: '1.3'
    cwd: /work/main
    config_sources:
    - path: hydra.conf
      schema: pkg
      provider: hydra
    - path: moedist.configs
      schema: pkg
      provider: main
    - path: ''
      schema: structured
      provider: schema
    output_dir: ???
    choices:
      optimizer: adamw
      parallel: expert
      data: stdlib
      recipe: nvfp4
      model: tiny
      hydra/env: default
      hydra/callbacks: null
      hydra/job_logging: none
      hydra/hydra_logging: none
      hydra/hydra_help: default
      hydra/help: default
      hydra/sweeper: basic
      hydra/launcher: basic
      hydra/output: default
  verbose: false
model:
  hidden_size: 128
  intermediate_size: 64
  num_experts: 24
  top_k: 2
  num_layers: 2
  num_heads: 4
  router:
    use_pre_softmax: false
    scaling_factor: 1.0
    num_groups: null
    group_topk: null
recipe:
  name: nvfp4
  matmul: auto
  gradient_rounding: stochastic
  preactivation_bits: 16
data:
  sequence_length: 64
  batch_size: 8
  validation_batches: 8
parallel:
  shard_experts: true
  device: auto
  timeout_seconds: 600
optimizer:
  lr: 0.004
  betas:
  - 0.9
  - 0.95
  weight_decay: 0.1
  warmup_steps: 20
  final_lr_fraction: 0.1
  max_grad_norm: 1.0
steps: 40
accumulation_steps: 2
seed: 0
log_every: 20

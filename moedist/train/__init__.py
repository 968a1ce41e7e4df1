"""The trainer: `torchrun --nproc-per-node N -m moedist.train [Hydra overrides]`."""

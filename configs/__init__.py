"""The trainer's Hydra configuration, installed as `moedist.configs`."""

"""Fitting a checkpoint's tensors to a model's parameters, for `from_pretrained` in hf/load.py."""

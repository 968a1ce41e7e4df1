"""Turning a model's weights into a checkpoint's tensors and configs, for `save_pretrained` in hf/save.py."""

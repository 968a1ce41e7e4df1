"""Frozen weights, which are kept only in four bits, for inference and for training adapters.

W4A16 means 4-bit weights with 16-bit activations. csrc/ has the CUDA kernels that multiply the two.
"""

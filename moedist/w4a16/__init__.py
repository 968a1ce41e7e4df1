"""Weights that are kept only in four bits, for inference."""

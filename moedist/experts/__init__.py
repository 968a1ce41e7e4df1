"""The expert MLP: its activation kernels, its two precisions, its autograd function and its module."""

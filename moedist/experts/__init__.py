"""The expert MLP: its activation kernels, its flows, its autograd function and its module."""

"""Compiling every kernel for GPUs that are not here, and reading what comes out."""

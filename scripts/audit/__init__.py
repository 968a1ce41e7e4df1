"""Compiling every kernel for cards that are not here, and reading what comes out."""

"""The expert MLP: its module, its autograd function, and the passes that run it over a backend."""

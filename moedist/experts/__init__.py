"""The expert MLP.

A call goes from the module in module.py to the autograd function in function.py. That runs the forward and the backward
of passes.py, or those of sharded.py over several ranks, and they call the steps of a backend in backends/.
"""

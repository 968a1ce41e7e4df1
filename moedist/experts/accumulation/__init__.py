"""What a layer keeps between the micro-batches of a step: its weights' GEMM operands, and their summed gradients.

model/ has the blocks, `accumulate` and `reuse_weights`, that put these on a layer.
"""

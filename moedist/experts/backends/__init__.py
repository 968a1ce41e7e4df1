"""The GEMM steps of the expert MLP, for each way of computing a recipe. passes.py calls them in one order for all."""

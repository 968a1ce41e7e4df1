"""The steps of the expert MLP that depend on the recipe. passes.py calls them in one order for every flow."""

"""The functions that a training script calls on a whole model."""

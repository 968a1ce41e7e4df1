"""What every other package stands on: how kernels and stages run, and how torch and the GPU are asked."""

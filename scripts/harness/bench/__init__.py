"""The parts of the benchmarks, and of the scripts that run pretrained models."""

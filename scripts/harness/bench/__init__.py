"""The parts that the benchmarks share: their problems, their baselines and their timers."""

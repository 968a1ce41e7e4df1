"""The parts of bench_layer.py."""

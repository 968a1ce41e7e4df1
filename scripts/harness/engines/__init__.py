"""The parts of check_engines.py that run in a serving engine's own environment, without moedist."""

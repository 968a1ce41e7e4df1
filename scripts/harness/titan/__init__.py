"""The parts of check_torchtitan.py that run on its ranks."""

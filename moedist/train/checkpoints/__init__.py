"""A run's checkpoints: saving them, their checksums, and resuming from one."""

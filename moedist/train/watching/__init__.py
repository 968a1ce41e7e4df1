"""What a run shows: its lines and progress bar, its records and dashboards, and comparisons of runs."""

# Save nothing, not even at the end or on a signal.
enabled: false

# Save nothing, not even at the end or on a signal.
keep: 0

"""From the user's files to batches: sources ─ documents ─ a cached token file ─ random windows."""

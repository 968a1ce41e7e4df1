"""From the user's files to batches: files ─ documents ─ a cached token file ─ random windows."""

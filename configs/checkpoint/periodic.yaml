# The defaults of CheckpointSettings.

# The sources of Python's standard library, as bytes.
sequence_length: 128
batch_size: 24 # sequences in one step, over all ranks
validation_batches: 16

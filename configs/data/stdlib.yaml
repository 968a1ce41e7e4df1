# Until data.path is set, the text is the source of Python's standard library.
sequence_length: 128
batch_size: 24 # sequences in one step, over all ranks
validation_batches: 16

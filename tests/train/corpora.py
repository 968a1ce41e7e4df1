"""Loading a corpus from a few files, and reading all its tokens."""

import numpy as np

from moedist.train.data.corpus import Corpus
from moedist.train.settings import DataSettings


def data_settings(*paths, **given):
    plain = {"sequence_length": 1, "batch_size": 1, "validation_batches": 1}
    plain |= {"validation_fraction": 0.25} if paths and "validation_path" not in given else {}
    return DataSettings(path=[str(path) for path in paths] or None, **plain | given)


def load(*paths, **given):
    return Corpus.load(data_settings(*paths, **given))


def tokens_of(*parts):
    spans = [span for windows in parts for span in windows.spans if span.length]
    return np.concatenate([span.read(0, span.length) for span in spans]).tolist()


def content(*paths, **given):
    corpus = load(*paths, **given)
    return tokens_of(corpus.training, corpus.validation)

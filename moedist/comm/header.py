"""The header that ranks swap before any token: int32 words, whose number does not depend on any setting.

rows and pairs of each of MAX_CHUNKS chunks | the sender's need for a backward | serial | layer | its terms, as JSON

The *terms* are the settings on which all ranks must agree. whereabouts.py explains the serial and the layer.
"""

import dataclasses
import functools
import json
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moedist.comm.agreement import check_agreement, flat_terms
from moedist.config import MAX_CHUNKS
from moedist.runtime import compat

NEED, SERIAL, LAYER, TERMS = range(2 * MAX_CHUNKS, 2 * MAX_CHUNKS + 4)  # the words at which these start
TERMS_BYTES = 256
# A rank that needs no gradient still serves its peers' backward, unless it runs a graph that was compiled without one.
# KEEPS is NEEDS inside a compiled checkpoint, which will not repeat the combine.
SERVES, NEEDS, REFUSES, KEEPS = range(4)


@functools.cache
def terms_text(names: tuple[str, ...], values: tuple[Any, ...]) -> str:
    """The terms as a JSON object, with an entry for each field of a dataclass among them."""
    nested = [vars(value) if dataclasses.is_dataclass(value) else value for value in values]
    return json.dumps(flat_terms(dict(zip(names, nested, strict=True))), default=str)


def blank_header(terms: str, need: int, device: torch.device, layer: int = 0) -> Tensor:
    """A header [1, ·] without its counts and serial. It is cached, because a copy to the device is a host sync."""
    return (_blank if compat.tracing() else _cached_blank)(terms, need, device, layer)


def _blank(terms: str, need: int, device: torch.device, layer: int) -> Tensor:
    text = json.dumps(list(json.loads(terms).values())).encode().ljust(TERMS_BYTES)
    assert len(text) == TERMS_BYTES
    return torch.tensor(
        [[*[0] * NEED, need, 0, layer, *np.frombuffer(text, np.int32).tolist()]], dtype=torch.int32, device=device
    )


@functools.cache
def _cached_blank(terms: str, need: int, device: torch.device, layer: int) -> Tensor:
    with compat.without_dispatch_modes():
        return _blank(terms, need, device, layer)


@functools.cache
def serial_unit(device: torch.device) -> Tensor:
    """A header of zeros with a serial of 1."""
    with compat.without_dispatch_modes():
        return torch.tensor(
            [[at == SERIAL for at in range(TERMS + TERMS_BYTES // 4)]], dtype=torch.int32, device=device
        )


def check_terms(got: np.ndarray, terms: str) -> None:
    """Raise unless all headers hold the same terms."""
    if got[:, TERMS:].tobytes() != got[0, TERMS:].tobytes() * len(got):
        names = list(json.loads(terms))
        check_agreement([dict(zip(names, json.loads(row.tobytes()), strict=False)) for row in got[:, TERMS:]])


def read_headers(sent: Tensor, got: Tensor, terms: str, chunks: int) -> tuple[list[list[int]], bool]:
    """Check the headers, which are on the CPU, and return their counts and whether any rank needs a gradient.

    The counts are a list for each chunk: the rows sent to each rank, those received from each, and the pairs received.
    """
    own, others = sent.numpy(), got.numpy()
    check_terms(others, terms)
    send, (*receive, needs) = own[:, : 2 * chunks].T.tolist(), others[:, :SERIAL].T.tolist()
    backward = NEEDS in needs or KEEPS in needs
    if backward and REFUSES in needs:
        raise ValueError(
            f"whether a gradient is needed is {[need in (NEEDS, KEEPS) for need in needs]} by rank; under "
            "torch.compile it must be the same on all ranks, even one with no tokens"
        )
    return [[*send[at], *receive[at], sum(receive[at + 1])] for at in range(0, 2 * chunks, 2)], backward

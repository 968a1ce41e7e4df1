"""The state of all ranks' random generators, as one string.

A distributed checkpoint keeps one rank's copy of a plain value, and no tensor's shape may depend on the rank count.
"""

import json
import zlib

import torch
import torch.distributed as dist

from moedist.comm.agreement import of_each_rank


def _generators(device: torch.device) -> dict[str, torch.Generator]:
    own = {"cuda": torch.cuda.default_generators[device.index]} if device.type == "cuda" else {}
    return {"cpu": torch.default_generator, **own}


def random_states(device: torch.device) -> str:
    """Gather every rank's generator states into one JSON string. All ranks must call it."""
    own = {kind: generator.get_state().numpy().tobytes().hex() for kind, generator in _generators(device).items()}
    return json.dumps(of_each_rank(own))


def set_random_state(saved: str, device: torch.device) -> None:
    """Restore this rank's generators. A new rank copies the others if several were in step, or else gets a new seed."""
    rank, by_rank = dist.get_rank() if dist.is_initialized() else 0, json.loads(saved)
    for kind, generator in _generators(device).items():
        states = [states[kind] for states in by_rank if kind in states]
        if rank < len(states) or len(states) > len(set(states)) == 1:
            generator.set_state(torch.frombuffer(bytearray.fromhex(states[rank % len(states)]), dtype=torch.uint8))
        else:
            generator.manual_seed(zlib.crc32(f"{saved}{kind}{rank}".encode()))

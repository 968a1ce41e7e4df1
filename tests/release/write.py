"""Write one small file of every stored format, with the moedist that is first on the path.

    PYTHONPATH=RELEASED_CHECKOUT python tests/release/write.py tests/release/COMMIT

Use the oldest supported torch, whose files the newer ones read. Only public names are used here, so the tests also
take their layers and batches from this module. `expected.pt` holds what the writing version computed from each file.
"""

import copy
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh

import moedist

CONFIG = moedist.MoEConfig(
    32,
    32,
    4,
    2,
    recipe=moedist.Recipe.named("nvfp4", matmul="bf16", gradient_rounding="nearest"),
    router=moedist.RouterConfig(score_function="sigmoid", expert_bias=True, gate_bias=True),
    balance=moedist.BalanceConfig(sequence_aux_loss=0.1, bias_update_rate=0.01),
    mlp_bias=True,
    shared_intermediate_size=32,
    shared_expert_gate=True,
)
EXPORTS = ("compressed-tensors", "modelopt")
RUN = ["model.hidden_size=32", "model.intermediate_size=32", "model.num_experts=2", "model.num_layers=1"]
RUN += ["data.sequence_length=16", "data.batch_size=4", "data.validation_batches=1", "balance=bias"]
RUN += ["recipe.gradient_rounding=nearest", "optimizer.warmup_steps=1", "log_every=1"]
TEXT = "".join(f"{n} times {n} is {n * n}.\n" for n in range(300))


def batch(seed):
    return torch.randn(2, 6, 32, generator=torch.Generator().manual_seed(seed))


def token_ids():
    return torch.arange(24).view(2, 12) * 5 % 32


def train_step(layer, optimizer, seed):
    """The output and every gradient of one step, after which the parameters and the routing bias have moved."""
    optimizer.zero_grad()
    y = layer(batch(seed).to(layer.gate.weight.device))
    y.square().mean().backward()
    results = [y.detach(), *(whole(parameter.grad) for parameter in layer.parameters())]
    optimizer.step()
    moedist.update_balance(layer)
    return results


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().clone()


def sgd(layer):
    return torch.optim.SGD(layer.parameters(), lr=0.5, momentum=0.9)


def write_layers(folder):
    torch.manual_seed(0)
    layer = moedist.MoE(CONFIG)
    train_step(layer, sgd(layer), 0)
    layer.zero_grad()
    frozen = moedist.freeze(copy.deepcopy(layer))
    torch.save(layer.state_dict(), folder / "state_dict.pt")
    torch.save(layer, folder / "module.pt")
    torch.save(frozen.state_dict(), folder / "frozen_state_dict.pt")
    torch.save(frozen, folder / "frozen_module.pt")
    optimizer = sgd(layer)
    return {"steps": [train_step(layer, optimizer, seed) for seed in (1, 2)], "frozen": frozen(batch(1)).detach()}


def write_shards(rank, folder, scratch):
    """Both ranks train on the same batches, so any number of ranks goes on to the same values."""
    dist.init_process_group("gloo", f"file://{scratch}/store", rank=rank, world_size=2)
    torch.manual_seed(0)
    layer = moedist.MoE(CONFIG)
    moedist.shard_experts(layer, init_device_mesh("cpu", (2,)))
    optimizer = sgd(layer)
    train_step(layer, optimizer, 0)
    os.chdir(folder)  # a checkpoint records the path that it was given
    dcp.save({"run": moedist.TrainingState(layer, optimizer)}, checkpoint_id="training_state")
    steps = [train_step(layer, optimizer, seed) for seed in (1, 2)]
    if rank == 0:
        torch.save(steps, Path(scratch, "steps.pt"))
    dist.destroy_process_group()


def write_run(folder):
    """Write a run of 2 steps, and return its records after 4. A run stores absolute paths, so it is made in /tmp."""
    place = Path("/tmp/moedist-release")
    place.mkdir()
    (place / "corpus.txt").write_text(TEXT)
    trainer = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--nproc-per-node=2",
        "-m",
        "moedist.train",
    ]
    for steps in (2, 4):
        options = [*RUN, "data.path=corpus.txt", "hydra.run.dir=run", f"steps={steps}"]
        subprocess.run([*trainer, *options], cwd=place, check=True)
        if steps == 2:
            shutil.copytree(place / "run", folder / "run")
    records = (place / "run" / "metrics.jsonl").read_text()
    shutil.rmtree(place)
    return records


def write_exports(folder):
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 32, "num_hidden_layers": 1}
    config = transformers.MixtralConfig(
        **sizes, num_attention_heads=2, num_key_value_heads=2, num_local_experts=2, initializer_range=0.1
    )
    model, loaded = transformers.MixtralForCausalLM(config), {}
    moedist.hf.convert(model)
    for format in EXPORTS:
        moedist.hf.save_pretrained(model, folder / format, format=format)
        again = moedist.hf.from_pretrained(folder / format)
        loaded[format] = {"state": again.state_dict(), "logits": again(token_ids()).logits.detach()}
    return loaded


def main(folder):
    folder.mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.spawn(write_shards, (folder, scratch), nprocs=2)
        expected = {"sharded steps": torch.load(Path(scratch, "steps.pt"))}
    expected |= write_layers(folder) | write_exports(folder) | {"records": write_run(folder)}
    torch.save(expected, folder / "expected.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())

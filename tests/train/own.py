"""A model, a gate and an optimizer as a user writes them. The docs' examples are run by test_targets.py."""

import torch
from torch import nn

import moedist


class Model(nn.Module):
    """With a tie, a buffer and weights of its own drawing, none of which `reset_parameters` would restore."""

    def __init__(self, config, vocab_size, depth=2, experts_on=None, spare=False):
        super().__init__()
        self.embedding = nn.Embedding(vocab_size, config.hidden_size)
        self.blocks = nn.ModuleList(moedist.MoE(config, experts_on) for _ in range(depth))
        self.head = nn.Linear(config.hidden_size, vocab_size, bias=False)
        self.head.weight = self.embedding.weight
        self.spare = nn.Linear(2, 2) if spare else None
        self.register_buffer("factor", torch.tensor(0.5), persistent=False)
        nn.init.normal_(self.embedding.weight, std=0.1)

    def forward(self, ids):
        x = self.embedding(ids)
        for block in self.blocks:
            x = x + self.factor * block(x)
        return self.head(x)


class GivesLoss(Model):
    def forward(self, ids):
        return super().forward(ids).mean()


def with_another_config(config, vocab_size):
    return Model(moedist.MoEConfig(32, 32, 4, 1), vocab_size)


def with_a_meta_buffer(config, vocab_size):
    model = Model(config, vocab_size)
    model.factor = model.factor.to("meta")
    return model


class Gate(nn.Module):
    def __init__(self, config, biased=True):
        super().__init__()
        self.config, self.linear = config, nn.Linear(config.hidden_size, config.num_experts, bias=False)
        self.register_buffer("expert_bias" if biased else "zeros", torch.zeros(config.num_experts))

    def forward(self, x, mask=None, *, replay=None):
        scores = self.linear(x).flatten(0, -2).float().sigmoid()
        index = (scores + next(self.buffers())).topk(self.config.top_k).indices
        return moedist.router.Routing.from_indices(index, scores.gather(1, index), self.config.num_experts)


class GateOfTokensAlone(Gate):
    def forward(self, x):
        return super().forward(x)

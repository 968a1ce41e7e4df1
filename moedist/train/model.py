"""A small decoder-only language model whose every MLP is a `MoE`."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moedist.layer import MoE
from moedist.switch import set_recipe
from moedist.train.data import VOCABULARY
from moedist.train.settings import ModelSettings


def rotate(x: Tensor) -> Tensor:
    """Rotary position embedding of x [..., L, D]."""
    length, half = x.shape[-2], x.shape[-1] // 2
    frequencies = 10000 ** (-torch.arange(half, device=x.device) / half)
    angles = torch.arange(length, device=x.device)[:, None] * frequencies
    cos, sin, (first, second) = angles.cos(), angles.sin(), x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], -1).to(x.dtype)


class Attention(nn.Module):
    def __init__(self, hidden: int, heads: int):
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(hidden, 3 * hidden, bias=False)
        self.out = nn.Linear(hidden, hidden, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        query, key = rotate(qkv[:2])
        return self.out(F.scaled_dot_product_attention(query, key, qkv[2], is_causal=True).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, settings: ModelSettings):
        super().__init__()
        self.attention_norm = nn.RMSNorm(settings.hidden_size)
        self.attention = Attention(settings.hidden_size, settings.num_heads)
        self.moe_norm = nn.RMSNorm(settings.hidden_size)
        self.moe = MoE(settings)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x))
        return x + self.moe(self.moe_norm(x))


class LanguageModel(nn.Module):
    def __init__(self, settings: ModelSettings):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, settings.hidden_size)
        self.blocks = nn.Sequential(*(Block(settings) for _ in range(settings.num_layers)))
        self.norm = nn.RMSNorm(settings.hidden_size)
        self.head = nn.Linear(settings.hidden_size, VOCABULARY, bias=False)
        nn.init.normal_(self.embedding.weight, std=0.1)
        for layer in settings.bf16_layers:
            set_recipe(self.blocks[layer], "bf16")

    def forward(self, batch: Tensor) -> Tensor:
        """The mean loss, in nats per byte, of predicting each next byte of batch [B, L + 1]. bf16 on a GPU."""
        with torch.autocast(batch.device.type, torch.bfloat16, enabled=batch.is_cuda):
            logits = self.head(self.norm(self.blocks(self.embedding(batch[:, :-1]))))
        return F.cross_entropy(logits.flatten(0, 1).float(), batch[:, 1:].flatten())

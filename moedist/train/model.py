"""A decoder-only language model whose every MLP is a `MoE`."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from moedist.layer import MoE
from moedist.model.switch import set_recipe
from moedist.recipe import Recipe
from moedist.runtime.shards import draw_like_linear_
from moedist.train.settings.model import ModelSettings


class Norm(nn.RMSNorm):
    """RMSNorm that casts its weight to the input's dtype, as the fused kernel needs."""

    def __init__(self, size: int):
        super().__init__(size, eps=1e-6)

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.normalized_shape, self.weight.to(x.dtype), self.eps)


class Embedding(nn.Embedding):
    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=0.1)


class RecentPositions(nn.Module):
    """A causal depthwise convolution of x [B, L, H], which helps where a token is only a byte."""

    def __init__(self, hidden: int, width: int):
        super().__init__()
        self.weight = nn.Parameter(torch.empty(hidden, width))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        draw_like_linear_(self.weight)

    def forward(self, x: Tensor) -> Tensor:
        hidden, width = self.weight.shape
        return F.conv1d(F.pad(x.mT, (width - 1, 0)), self.weight[:, None], groups=hidden).mT


def rotation(length: int, size: int, device: torch.device) -> Tensor:
    """Return the RoPE factors [2, L, 1, D]: cosines for a head's values, and sines for the same with halves swapped."""
    frequencies = 10000 ** (-torch.arange(0, size, 2, device=device) / size)
    angles = torch.arange(length, device=device)[:, None, None] * frequencies
    return torch.stack([angles.cos().repeat(1, 1, 2), torch.cat([-angles.sin(), angles.sin()], -1)])


def rotate(x: Tensor, factors: Tensor) -> Tensor:
    """Apply RoPE to x [B, L, heads, D]."""
    return torch.addcmul(x * factors[0], x.roll(x.shape[-1] // 2, -1), factors[1])


class Attention(nn.Module):
    """Causal self-attention with RoPE and normalized queries and keys."""

    def __init__(self, settings: ModelSettings):
        super().__init__()
        hidden, width = settings.hidden_size, settings.conv_width
        self.size = settings.head_size or hidden // settings.num_heads
        self.heads = settings.num_heads, *(settings.num_kv_heads or settings.num_heads,) * 2
        self.conv = RecentPositions(hidden, width) if width else None
        self.qkv = nn.Linear(hidden, sum(self.heads) * self.size, bias=False)
        self.query_norm, self.key_norm = Norm(self.size), Norm(self.size)
        self.out = nn.Linear(self.heads[0] * self.size, hidden, bias=False)

    def forward(self, x: Tensor, factors: Tensor) -> Tensor:
        if self.conv is not None:
            x = x + self.conv(x)
        query, key, value = self.qkv(x).unflatten(-1, (-1, self.size)).split(self.heads, 2)
        query, key = rotate(self.query_norm(query), factors), rotate(self.key_norm(key), factors)
        query, key, value = (each.transpose(1, 2) for each in (query, key, value))
        y = F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=self.heads[0] > self.heads[1])
        return self.out(y.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, settings: ModelSettings):
        super().__init__()
        self.attention_norm = Norm(settings.hidden_size)
        self.attention = Attention(settings)
        self.moe_norm = Norm(settings.hidden_size)
        self.moe = MoE(settings)

    def forward(self, x: Tensor, factors: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x), factors)
        return x + self.moe(self.moe_norm(x))


class LanguageModel(nn.Module):
    def __init__(self, settings: ModelSettings, vocab_size: int, checkpointed: bool = False):
        super().__init__()
        self.checkpointed = checkpointed
        self.embedding = Embedding(vocab_size, settings.hidden_size)
        blocks = [Block(settings) for _ in range(settings.num_layers)]
        self.blocks = nn.ModuleList(blocks)
        self.norm = Norm(settings.hidden_size)
        self.head = nn.Linear(settings.hidden_size, vocab_size, bias=False)
        self.moes = tuple(block.moe for block in blocks)
        self.head_size = blocks[0].attention.size
        self.bf16_layers = {layer % settings.num_layers for layer in settings.bf16_layers}
        self.use(settings.recipe)

    def use(self, recipe: Recipe | str) -> None:
        """Set the recipe of all layers but `bf16_layers`."""
        for number, moe in enumerate(self.moes):
            set_recipe(moe, "bf16" if number in self.bf16_layers else recipe)

    def logits(self, ids: Tensor) -> Tensor:
        """Return the logits [B, L, V] of ids [B, L]. On a GPU it runs under bf16 autocast."""
        x = self.embedding(ids)
        factors = rotation(x.shape[1], self.head_size, x.device).to(torch.bfloat16 if x.is_cuda else x.dtype)
        with torch.autocast(x.device.type, torch.bfloat16, enabled=x.is_cuda):
            for block in self.blocks:
                x = checkpoint(block, x, factors, use_reentrant=False) if self.checkpointed else block(x, factors)
            return self.head(self.norm(x))

    def forward(self, batch: Tensor) -> Tensor:
        """Return the mean next-token loss of batch [B, L + 1], in nats."""
        return F.cross_entropy(self.logits(batch[:, :-1]).flatten(0, 1).float(), batch[:, 1:].flatten())

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from moedist import MoE, RouterConfig
from tests.rounded import limit_of, rounded_results
from tests.sides import error, same_bytes


class Dense(nn.Module):
    def __init__(self, names=("gate_proj", "up_proj", "down_proj"), act=F.silu, bias=False):
        super().__init__()
        self.names, self.act, self.dropout = names, act, nn.Dropout(0.5)
        for name in names[:-1]:
            setattr(self, name, nn.Linear(64, 192 // len(names[:-1]), bias))
        setattr(self, names[-1], nn.Linear(96, 64, False))

    def forward(self, x):
        *ups, down = (getattr(self, name) for name in self.names)
        gate, up = torch.cat([layer(x) for layer in ups], -1).chunk(2, -1)
        return self.dropout(down(self.act(gate) * up))


@pytest.mark.parametrize(
    ("mlp", "router", "activation"),
    [
        ({}, {}, "swiglu"),
        ({"names": ("w1", "w3", "w2"), "act": F.gelu}, {"score_function": "sigmoid", "scaling_factor": 2.5}, "geglu"),
        ({"names": ("gate_up_proj", "down_proj"), "act": nn.GELU("tanh"), "bias": True}, {}, "geglu_tanh"),
    ],
)
def test_it_starts_with_the_dense_output(mlp, router, activation):
    dense, x = Dense(**mlp), torch.randn(3, 7, 64)
    layer = MoE.from_dense(dense, 6, 2, router=RouterConfig(**router))
    assert dense.dropout.training and layer.config.activation == activation
    assert error(layer(x), dense.eval()(x)) < 1e-5


def test_the_experts_part_ways_in_fp4_and_leave_the_mlp_alone():
    dense, x = Dense().bfloat16().eval(), torch.randn(40, 64).bfloat16()
    before, layer = dense(x), MoE.from_dense(dense, 4, 2, "nvfp4")
    assert error(layer(x), before) > 0.01
    assert error(layer(x), rounded_results(layer, x, x)[0]) < limit_of(layer.config.recipe, x.device)
    layer(x).sum().backward()
    torch.optim.SGD(layer.parameters(), 0.1).step()
    assert error(*layer.experts.down_proj[:2]) > 0.01 and same_bytes(dense(x), before)


@pytest.mark.parametrize(
    ("mlp", "router", "message"),
    [
        (nn.Linear(2, 2), {}, "must be a gated MLP"),
        (Dense(act=F.relu), {}, "does not compute a gated MLP"),
        (Dense(), {"use_pre_softmax": True}, "normalize=True"),
    ],
)
def test_what_would_change_the_output_is_refused(mlp, router, message):
    with pytest.raises(ValueError, match=message):
        MoE.from_dense(mlp, 4, 2, router=RouterConfig(**router))

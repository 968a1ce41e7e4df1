"""What `scripts/bench_adapters.py` times, at small sizes."""

import pytest
import torch

from harness.bench import adapted
from harness.bench.problem import Problem, Shape
from tests.sides import BEST_DEVICE, within

transformers = pytest.importorskip("transformers")
SMALL = {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 32, "num_local_experts": 4, "vocab_size": 64}
SMALL |= {"num_experts_per_tok": 2, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}


def test_the_layers_compute_the_same():
    shape, bf16 = Shape(600, 64, 32, 4, 2), {"device": BEST_DEVICE, "dtype": torch.bfloat16}
    x, dy = torch.randn(2, 600, 64, **bf16)
    weights = [torch.nn.Parameter(torch.randn(size, **bf16) / 8) for size in ((4, 64), (4, 64, 64), (4, 64, 32))]
    steps, want = adapted.layer_steps(Problem(shape, x.requires_grad_(), dy, *weights), 8, ["nvfp4_w4a8", None])
    assert len(want) == 6 and within(0.015, steps["no recipe"](), want) and within(0.1, steps["nvfp4_w4a8"](), want)


@pytest.mark.slow
@pytest.mark.parametrize("name", adapted.MODELS)
def test_both_models_train_the_same_number_of_parameters(name):
    pytest.importorskip("peft")
    kind, fields = adapted.MODELS[name]
    config = transformers.AutoConfig.for_model(kind, **fields | SMALL, moe_intermediate_size=32)
    models = adapted.our_model(config, 4, "nvfp4_w4a8", BEST_DEVICE), adapted.peft_model(config, 4, BEST_DEVICE)
    ours, theirs = (sum(each.numel() for each in model.parameters() if each.requires_grad) for model in models)
    assert ours == theirs == 2 * 4 * 4 * (64 + 64 + 32 + 64)
    for model in models:
        step = adapted.training_step(model, torch.randint(64, (1, 600), device=BEST_DEVICE), lr=1e-2)
        first, *_, last = (step() for _ in range(4))
        assert last < first - 0.001  # more than the rounding moves it

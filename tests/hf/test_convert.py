import copy
import types

import pytest
import torch

import moedist
from moedist import Recipe
from moedist.experts.backends.base import Backend
from tests.hf.models import SIZES, each_family, experts_of, step, tiny, tokens, transformers
from tests.processes import python
from tests.rounded import all_experts, as_run, limit_of
from tests.sides import BEST_DEVICE, error, same_bytes

NEAREST = {"gradient_rounding": "nearest", "matmul": "bf16"}


def assert_close(got, want, limit=1e-4):
    assert got.keys() == want.keys()
    for name in want:
        assert error(got[name], want[name]) < limit, name


def in_nvfp4(module, x, index, weights):
    """The reference's output for a module of transformers' experts, from its own layout and activation."""
    up = "gate_up_proj" if module.has_gate else "up_proj"
    parameters = [getattr(module, name) for name in (up, "down_proj")]
    parameters = [weight.mT.contiguous() if module.is_transposed else weight for weight in parameters]
    parameters += [getattr(module, f"{name}_bias") for name in (up, "down_proj") if module.has_bias]
    activation = module._apply_gate if module.has_gate else module.act_fn
    return all_experts(as_run(Recipe(), x.device), activation, x, x, index, weights, parameters)[0]


@each_family
def test_bf16_matches_eager_and_changes_no_parameter(family):
    model = tiny(family)
    want, parameters = step(model, tokens()), dict(model.named_parameters())
    report = moedist.hf.convert(model, "bf16")
    activation = {"gpt_oss": "gpt_oss", "nemotron_h": "relu2"}.get(family, "swiglu")
    assert report == dict.fromkeys(experts_of(model), ("bf16", activation)) and len(report) == 2
    assert_close(step(model, tokens()), want)
    assert all(parameters.pop(name) is parameter for name, parameter in model.named_parameters()) and not parameters


@each_family
def test_nvfp4_trains(family):
    model, ids = tiny(family), tokens()
    exact = model(ids, labels=ids, use_cache=False)
    moedist.hf.convert(model)
    calls = []
    hooks = [module.register_forward_hook(lambda *call: calls.append(call)) for module in experts_of(model).values()]
    assert error(model(ids, use_cache=False).logits, exact.logits) > 1e-3 and len(calls) == 2
    for hook, (module, inputs, output) in zip(hooks, calls, strict=True):
        hook.remove()
        assert error(output, in_nvfp4(module, *inputs)) < limit_of(Recipe(), BEST_DEVICE)
    optimizer = torch.optim.Adam(moedist.expert_parameters(model), 1e-2)
    for _ in range(12):
        step(model, ids)
        optimizer.step()
    assert model(ids, labels=ids, use_cache=False).loss < 0.7 * exact.loss


@pytest.mark.parametrize("name", ["nvfp4", "nvfp4_nvidia", "bf16"])
def test_transposed_interleaved_experts_give_the_bits_of_our_own_layer(name, device):
    block, recipe = tiny("gpt_oss", device).model.layers[0].mlp, Recipe.named(name, **NEAREST)
    ours = moedist.MoE.from_block(block, recipe).experts
    moedist.hf.convert(block, recipe)
    x, (weights, index) = torch.randn(9, 96, device=device), torch.rand(9, 4, device=device).topk(2)
    results = [module(x, index, weights) for module in (block.experts, ours)]
    same = same_bytes if recipe.quantized else lambda *pair: error(*pair) < 1e-6  # a transposed GEMM sums otherwise
    assert same(*results)
    sum(results).square().sum().backward()
    got, want = block.experts.gate_up_proj.grad, ours.gate_up_proj.grad
    assert same(torch.cat([got[..., ::2], got[..., 1::2]], -1).mT, want)
    assert same(block.experts.down_proj.grad.mT, ours.down_proj.grad)


@pytest.mark.parametrize("recipe", ["bf16", "nvfp4_nvidia"])
def test_no_copy_of_a_weight_is_kept_for_backward(recipe):
    model, kept = tiny("gpt_oss"), []
    moedist.hf.convert(model, recipe)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        model(tokens(rows=1)[:, :2])
    own = {parameter.data_ptr() for parameter in model.parameters()}
    large = [tensor for tensor in kept if tensor.numel() >= model.model.layers[0].mlp.experts.down_proj.numel()]
    assert len(large) == 4 and all(tensor.data_ptr() in own for tensor in large)


@pytest.mark.parametrize(
    ("family", "settings"),
    [("mixtral", {"hidden_act": "relu"}), ("nemotron_h", {"mlp_hidden_act": "gelu"}), ("gpt_oss", {})],
)
def test_another_activation_runs_unfused(family, settings):
    model = tiny(family, **settings)
    for module in experts_of(model).values():
        module.limit = 0.5  # gpt-oss's clamp
    want = step(model, tokens())
    assert {layer.activation for layer in moedist.hf.convert(model, "bf16").values()} == {"unfused"}
    assert_close(step(model, tokens()), want)


@pytest.mark.slow
@pytest.mark.parametrize(
    "recipe",
    [{"name": "bf16"}, {}, {"preactivation_bits": 8}, {"requantize": True}, {"name": "nvfp4_nvidia"}],
    ids=lambda settings: "-".join(map(str, settings.values())),
)
def test_unfused_follows_the_fused_path_in_every_backend(recipe, device):
    """A clamp that these values never reach changes the path alone."""
    block, runs = tiny(device=device).model.layers[0].mlp, []
    x = torch.randn(1, 9, 96, device=device, requires_grad=True)
    for activation in ("swiglu", "unfused"):
        assert moedist.hf.convert(block, Recipe(**recipe | NEAREST))["experts"].activation == activation
        y = block(x)
        runs.append(dict(enumerate([y, *torch.autograd.grad(y, [x, *block.parameters()], x)])))
        block.experts._apply_gate = types.MethodType(far_clamp, block.experts)
    # Unfused, h and dz are rounded to bf16 before they are quantized, which moves a code in a hundred.
    assert_close(runs[1], runs[0], 1e-5 if recipe.get("name") == "bf16" else 0.06)


def far_clamp(self, z):
    gate, up = z.float().clamp_(max=1000).chunk(2, -1)
    return self.act_fn(gate) * up


def test_chosen_layers_stay_in_bf16():
    for choice in ([2], [-1], ["model.layers.2"]):
        report = moedist.hf.convert(model := tiny("deepseek_v3"), bf16_layers=choice)
        assert [layer.recipe for layer in report.values()] == ["nvfp4", "bf16"]
    assert "1 × bf16, swiglu: model.layers.2.mlp.experts" in str(report)
    want = tiny("deepseek_v3")(tokens()).logits
    assert error(model(tokens()).logits, want) > 1e-3
    moedist.set_recipe(model.model.layers[1], "bf16")
    assert error(model(tokens()).logits, want) < 1e-5


def test_a_model_with_the_same_config_is_left_alone():
    model = tiny()
    other = type(model)(model.config).to(BEST_DEVICE)
    want = other(tokens()).logits
    moedist.hf.convert(model)
    assert same_bytes(other(tokens()).logits, want)


def test_router_logits_and_the_auxiliary_loss_stay():
    model = tiny("qwen3_moe")
    want = model(tokens(), labels=tokens(), output_router_logits=True)
    moedist.hf.convert(model, "bf16")
    got = model(tokens(), labels=tokens(), output_router_logits=True)
    assert error(torch.stack(got.router_logits), torch.stack(want.router_logits)) < 1e-5
    assert error(got.aux_loss, want.aux_loss) < 1e-5


def test_generate():
    model, options = tiny("qwen3_moe").eval(), {"max_new_tokens": 5, "do_sample": False}
    want = model.generate(tokens(rows=1), **options)
    moedist.hf.convert(model, "bf16")
    assert torch.equal(model.generate(tokens(rows=1), **options), want)
    moedist.hf.convert(model)
    plain = model.generate(tokens(rows=1), **options)
    with moedist.reuse_weights(model):
        assert torch.equal(model.generate(tokens(rows=1), **options), plain) and plain.shape == want.shape


@pytest.mark.parametrize("mode", ["reentrant", "checkpointed", "reused", "compiled", "copied"])
def test_other_ways_to_run_give_the_same_gradients(mode):
    model = tiny("gpt_oss")
    moedist.hf.convert(model, Recipe(**NEAREST))
    want = step(model, tokens())
    if mode in ("reentrant", "checkpointed"):
        model.gradient_checkpointing_enable({"use_reentrant": mode == "reentrant"})
    for module in experts_of(model).values() if mode == "compiled" else ():
        module.compile(fullgraph=True, backend="aot_eager")
    if mode == "reused":
        with moedist.reuse_weights(model):
            step(model, tokens(1))
            got = step(model, tokens())
    else:
        got = step(copy.deepcopy(model) if mode == "copied" else model, tokens())
    assert_close(got, want, 1e-5)


@pytest.mark.slow
def test_a_pickled_model_runs_in_a_new_process(tmp_path):
    model = tiny(device="cpu", hidden_act="relu")
    moedist.hf.convert(model)
    torch.save((model, tokens(device="cpu"), model(tokens(device="cpu")).logits), tmp_path / "model.pt")
    code = f"import torch; m, x, y = torch.load({str(tmp_path / 'model.pt')!r}, weights_only=False)"
    assert float(python("-c", code + "; print(((m(x).logits - y).norm() / y.norm()).item())")) < 1e-5


@pytest.mark.parametrize("recipe", ["bf16", "nvfp4"])
@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16])
def test_autocast_and_bf16_parameters(recipe, weights):
    block, x = tiny("qwen3_moe").model.layers[0].mlp.experts, torch.randn(24, 96, device=BEST_DEVICE)
    scores, index = torch.rand(24, 4, device=BEST_DEVICE).bfloat16().topk(2)
    want = block(x, index, scores)
    moedist.hf.convert(block.to(weights), recipe)
    with torch.autocast(BEST_DEVICE.type, torch.bfloat16):
        got = block(x, index, scores)
    got.sum().backward()
    assert got.dtype == x.dtype and block.down_proj.grad.dtype == weights
    assert error(got, want) > 1e-4
    if recipe == "bf16":
        assert error(got, want) < 0.01
    else:
        assert error(got, in_nvfp4(block, x, index, scores)) < limit_of(Recipe(), BEST_DEVICE)


def test_lora_on_attention_with_frozen_experts(monkeypatch):
    peft = pytest.importorskip("peft")
    settings = {"r": 4, "target_modules": ["q_proj", "v_proj"], "init_lora_weights": False}
    model = peft.get_peft_model(tiny("qwen3_moe"), peft.LoraConfig(**settings))
    want = step(model, tokens())
    monkeypatch.setattr(Backend, "wgrad", lambda *_: pytest.fail("a frozen expert's gradient was computed"))
    moedist.hf.convert(model, "bf16")
    assert_close(step(model, tokens()), want)
    moedist.hf.convert(model)
    got = step(model, tokens())
    assert len(got) == 9 and all("lora" in name and got[name].any() for name in got.keys() - {"logits"})


def test_lora_on_the_experts_themselves():
    peft = pytest.importorskip("peft")
    settings = {"target_modules": [], "target_parameters": ["experts.down_proj"], "init_lora_weights": False}
    model, stock = tiny("qwen3_moe"), peft.get_peft_model(tiny("qwen3_moe"), peft.LoraConfig(r=2, **settings))
    moedist.hf.convert(model, "bf16")
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, **settings))
    model.load_state_dict(stock.state_dict())
    assert_close(step(model, tokens()), step(stock, tokens()))


def llama(kind, **settings):
    config = transformers.AutoConfig.for_model(kind, **SIZES, num_hidden_layers=1, **settings)
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config)


def with_attribute(name, value):
    model = tiny()
    setattr(model.model.layers[1].mlp.experts, name, value)
    return model


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: llama("llama"), {}, "LlamaForCausalLM has nothing to convert"),
        (lambda: llama("llama4_text"), {}, "Llama 4 is not supported"),
        (lambda: "mixtral", {}, "model is a str"),
        (tiny, {"recipe": "fp4"}, "recipe='fp4'"),
        (tiny, {"bf16_layers": [2]}, "holds 2, which has no experts"),
        (tiny, {"bf16_layers": -1}, "must be a list"),
        (lambda: tiny(intermediate_size=48), {}, r"layers\.0\.mlp\.experts.*intermediate_size=48"),
        (lambda: tiny().double(), {}, "gate_up_proj is torch.float64"),
        (lambda: with_attribute("_is_expert_parallel", True), {}, "already expert-parallel"),
        (lambda: with_attribute("has_post_expert_norm", True), {}, "normalizes each expert's output"),
        (lambda: with_attribute("act_fn", torch.nn.PReLU()), {}, r"layers\.1.*act_fn\.weight"),
    ],
)
def test_bad_input_is_refused_and_changes_nothing(make, options, message):
    model = make()
    with pytest.raises(ValueError, match=message):
        moedist.hf.convert(model, **options)
    assert isinstance(model, str) or not list(moedist.expert_parameters(model))

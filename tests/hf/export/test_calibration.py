import contextlib
import copy
import json
from functools import partial

import pytest
import torch

import moedist
from moedist.experts.state import state_of
from tests.hf.models import E, H, experts_of, step, tiny, tokens
from tests.hf.test_checkpoints import stored
from tests.reference import data, make_layer, results
from tests.sides import BEST_DEVICE, GPU, all_same, error, kernels, same_bytes, within

calibrate = moedist.hf.calibrate


def converted(family="mixtral", recipe="nvfp4", **options):
    moedist.hf.convert(model := tiny(family, **options), recipe)
    return model


@torch.no_grad()
def plain_range(module, x, index):
    """Of one call, with the module's own activation."""
    hidden = []
    for expert in range(E):
        matrix = (module.gate_up_proj if module.has_gate else module.up_proj)[expert]
        z = x[(index == expert).any(1)] @ (matrix if module.is_transposed else matrix.T)
        z = z + module.gate_up_proj_bias[expert] if module.has_bias else z
        hidden.append(module._apply_gate(z) if module.has_gate else module.act_fn(z))
    return torch.stack([x.abs().max(), torch.cat(hidden).abs().max()])


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "nemotron_h"])
def test_the_ranges_are_the_largest_inputs_over_all_batches(family):
    model, seen = converted(family, "bf16"), {}
    for name, module in experts_of(model).items():
        found = seen[name] = []
        module.register_forward_pre_hook(lambda own, args, found=found: found.append(plain_range(own, *args[:2])))
    with calibrate(model) as calibration, torch.inference_mode():
        for seed in range(3):
            model(tokens(seed), use_cache=False)
    assert calibration.keys() == seen.keys()
    for name, found in seen.items():
        assert calibration[name] == pytest.approx(torch.stack(found).amax(0).tolist(), rel=1e-5)


@pytest.mark.parametrize("kind", ["trained", "frozen"])
def test_rows_that_belong_to_no_expert_are_not_counted(kind, device):
    """A skipped index leaves rows that nothing writes, which the kernels' buffers fill with NaN."""
    module = converted(device=device).model.layers[0].mlp.experts
    x, index = torch.randn(6, H, device=device).bfloat16(), torch.tensor([[0, E], [2, 1], [E, E]] * 2, device=device)
    want = plain_range(module, x.float(), index).tolist()
    with calibrate(moedist.freeze(module) if kind == "frozen" else module) as calibration:
        module(x, index, torch.ones(6, 2, device=device))
    assert calibration[""].tokens == want[0] and calibration[""].hidden == pytest.approx(want[1], rel=0.3)  # 4 bits


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_training_goes_on_inside_the_block_and_is_as_before_after_it(family):
    model = converted(family, "bf16").train()
    model.gradient_checkpointing_enable()
    before = step(model, tokens())
    with calibrate(model) as from_a_forward, torch.no_grad():
        model(tokens(), use_cache=False)
    with calibrate(model) as from_training:
        inside = step(model, tokens())
    assert from_training == from_a_forward and len(from_training) == 2
    for name, value in step(model, tokens()).items():
        assert same_bytes(value, before[name]) and error(inside[name], value) < 1e-5, name


def test_the_backward_inside_the_block_is_the_fused_one_on_the_kernels_too(device):
    layer, batch = make_layer("bf16", device), data(device)
    want = results(layer, *batch)
    with calibrate(layer):
        assert within(1e-5, results(layer, *batch), want)


def steps_in_blocks(model, run, batches):
    """The ranges of a block for each batch, after a step outside any, which leaves recordings and graphs behind."""
    found = []
    run(batches[0])
    for batch in batches:
        with calibrate(model) as calibration:
            run(batch)
        found.append(torch.tensor(list(calibration.values())))
    return found


@pytest.mark.parametrize("kind", ["trained", "frozen"])
def test_every_call_counts_where_launches_are_replayed(kind):
    with kernels(replay=True) as device:
        module = converted(recipe="bf16", device=device).model.layers[0].mlp.experts
        x, index = torch.randn(4, H, device=device).bfloat16(), torch.tensor([[0, 3], [2, 1]] * 2, device=device)
        batches = [x, 4 * x]
        want = [plain_range(module, each.float(), index).cpu() for each in batches]
        module = moedist.freeze(module) if kind == "frozen" else module.requires_grad_(False)
        run = partial(module, top_k_index=index, top_k_weights=torch.ones(4, 2, device=device))
        got = steps_in_blocks(module, run, batches)
        with calibrate(module) as of_both:
            run(batches[0]), run(batches[1]), run(batches[0])
    assert within(0.3 if kind == "frozen" else 0.02, [each[0] for each in got], want)  # 4 bits, and bf16
    assert list(of_both[""]) == got[1][0].tolist()


@pytest.mark.parametrize("how", ["compiled", "checkpointed", "reentrant", "reused"])
def test_the_ranges_are_the_same_however_the_step_is_run(how):
    model, batches = converted(num_hidden_layers=1).train(), [tokens(0), tokens(1)]
    want = steps_in_blocks(model, partial(step, model), batches)
    if how == "compiled":
        torch.compiler.reset()
        model.model.layers[0].mlp.compile(**{"mode": "reduce-overhead"} if GPU else {"backend": "aot_eager"})
    elif how != "reused":
        model.gradient_checkpointing_enable({"use_reentrant": how == "reentrant"})
    with moedist.reuse_weights(model) if how == "reused" else contextlib.nullcontext():
        got = steps_in_blocks(model, partial(step, model), batches)
    assert all_same(got, want) and not same_bytes(*want)


def test_an_error_in_the_block_leaves_the_model_as_it_was():
    model = converted()
    with pytest.raises(ValueError, match="inside calibrate already"), calibrate(model) as calibration, calibrate(model):
        pass
    assert calibration == {}
    assert all(state_of(each).unfused is None and not each._forward_pre_hooks for each in experts_of(model).values())
    with pytest.raises(ValueError, match="no experts to calibrate"), calibrate(tiny()):
        pass


@pytest.mark.parametrize(
    ("format", "kind"), [("modelopt", "input_scale"), ("compressed-tensors", "input_global_scale")]
)
def test_the_input_scales_take_each_range_to_nvfp4_s_largest_value(format, kind, tmp_path):
    model = converted()
    with calibrate(model) as calibration, moedist.accumulate(model, 1):
        step(model, tokens())
    moedist.hf.save_pretrained(model, tmp_path / "a16", format)
    moedist.hf.save_pretrained(model, tmp_path / "a4", format, calibration=json.loads(json.dumps(calibration)))
    without, tensors = stored(tmp_path / "a16"), stored(tmp_path / "a4")
    assert all(same_bytes(tensors.pop(name), value) for name, value in without.items())
    for number, (tokens_amax, hidden_amax) in enumerate(calibration.values()):
        for expert in range(E):
            for matrix, amax in (("w1", tokens_amax), ("w3", tokens_amax), ("w2", hidden_amax)):
                scale = tensors.pop(f"model.layers.{number}.block_sparse_moe.experts.{expert}.{matrix}.{kind}")
                want = torch.tensor(amax / 2688 if format == "modelopt" else [2688 / amax])
                assert (scale.dtype, scale.shape) == (want.dtype, want.shape) and error(scale, want) < 2e-7
    assert not tensors


def test_a_calibration_that_cannot_give_scales_is_refused(tmp_path):
    model, names = converted(), ["model.layers.0.mlp.experts", "model.layers.1.mlp.experts"]
    with calibrate(model) as of_one_layer:
        model.model.layers[0].mlp(torch.randn(1, 4, H, device=BEST_DEVICE))
    broken = copy.deepcopy(model)
    broken.model.embed_tokens.weight.data[tokens()[0, 0]] = torch.nan
    with calibrate(broken) as of_nan:
        broken(tokens())
    good = dict.fromkeys(names, moedist.hf.InputRange(1, 2))
    for format, calibration, message in [
        ("modelopt", of_one_layer, f"no range for {names[1]}"),
        ("modelopt", {}, "save after the block"),
        ("modelopt", of_nan, "must be two finite magnitudes"),
        ("modelopt", dict.fromkeys(names, 3.0), "must be two finite magnitudes"),
        ("modelopt", tokens(), "calibration is a Tensor"),
        (None, good, "this save has none"),
    ]:
        with pytest.raises(ValueError, match=message):
            moedist.hf.save_pretrained(model, tmp_path / "out", format, calibration=calibration)
    assert not (tmp_path / "out").exists()

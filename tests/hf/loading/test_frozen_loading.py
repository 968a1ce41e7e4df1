"""`from_pretrained(frozen=True)`."""

import shutil

import pytest
import torch

import moedist
from moedist import Recipe
from moedist.experts.state import expert_layers, mlp_of, state_of
from moedist.hf.load import load_into
from moedist.w4a16.weight import FrozenWeight
from tests.hf.checkpoint.test_quantized_files import CT_NVFP4, STACKED_NVFP4, turned, two_outer_scales, write
from tests.hf.loading.test_loading import peak_of
from tests.hf.models import experts_of, tiny, tokens
from tests.hf.stored import (
    EXPERTS,
    STACKS,
    assert_same,
    fp8,
    mxfp4,
    nvfp4,
    of_family,
    quantized,
    qwen3_vl,
    rewrite,
    stored,
)
from tests.hf.test_checkpoints import gpt_oss_in_mxfp4
from tests.hf.test_sharded import is_routed, recorded_reads
from tests.parallel.problems import whole
from tests.ranks import on_ranks
from tests.sides import BEST_DEVICE, same_bytes

GATE, UP = (rf"experts\.\d+\.{role}_proj\.weight$" for role in ("gate", "up"))
LAST_UP = "model.layers.1.mlp.experts.3.up_proj.weight"


def load(folder, *recipe, **options):
    return moedist.hf.from_pretrained(folder, *recipe, **{"frozen": True, "device": BEST_DEVICE} | options)


def wide(folder, *recipe, **options):
    return load(folder, *recipe, frozen=False, **options)


def recipes_of(model):
    return [(state.frozen, state.keeps_recipe, state.recipe) for state in map(state_of, expert_layers(model))]


def assert_keeps_the_values(folder, **options):
    model, masters = load(folder, **options), wide(folder, dtype=torch.float32)
    for layer, master in zip(expert_layers(model), expert_layers(masters), strict=True):
        state = state_of(master)
        want = state.storage.view(mlp_of(master))
        for name, values in zip(state.names[:2], want, strict=False):
            assert same_bytes(getattr(layer, name).dequantize(), values.detach().flatten(1, -2)), name
    return model


def louder(encoder):
    return lambda weight: encoder(8 * weight)


@pytest.mark.parametrize(
    ("kind", "recipe", "dtype"),
    [
        ("packed INT4", "nvfp4_nvidia", None),
        ("FP8 in blocks", Recipe(name="nvfp4_w4a8", four_over_six=True), torch.bfloat16),
        ("nemotron_h", "bf16", None),
        ("granitemoe", "fp8", torch.float16),
        ("gpt_oss", "mxfp4_w4a8", None),
        ("gpt_oss", "nvfp4", torch.bfloat16),
    ],
)
def test_wider_weights_get_the_bytes_that_freeze_gives(kind, recipe, dtype, tmp_path):
    write(kind, tmp_path) if " " in kind else tiny(kind).save_pretrained(tmp_path)
    model, want = load(tmp_path, recipe, dtype=dtype), moedist.freeze(wide(tmp_path, recipe, dtype=dtype), recipe)
    assert_same(model.state_dict(), want.state_dict())
    assert recipes_of(model) == recipes_of(want) and all(state[:2] == (True, True) for state in recipes_of(model))
    kinds = [{name: (type(p), p.requires_grad) for name, p in each.named_parameters()} for each in (model, want)]
    assert kinds[0] == kinds[1]
    with torch.no_grad():
        assert same_bytes(model(tokens(), use_cache=False).logits, want(tokens(), use_cache=False).logits)
    for call in (lambda: model.save_pretrained(tmp_path / "saved"), lambda: load_into(model, tmp_path)):
        with pytest.raises(ValueError, match="frozen"):
            call()


@pytest.mark.parametrize(
    ("name", "encoders", "halves"),
    [
        ("mixtral", {EXPERTS: mxfp4()}, False),
        ("nemotron_h", {EXPERTS: CT_NVFP4}, False),
        ("qwen3_moe", {UP: louder(nvfp4()), r"(gate|down)_proj\.weight$": nvfp4()}, True),
        ("qwen3_moe", {STACKS: two_outer_scales(STACKED_NVFP4)}, True),
        ("granitemoe", {r"(input|output)_linear\.weight$": nvfp4()}, False),
        ("qwen3_vl", {STACKS: STACKED_NVFP4}, False),
        ("step3p7", {r"\.moe\.(gate|up|down)_proj\.weight$": nvfp4()}, None),
        ("inkling", {r"\.experts\.w(13|2)_weight$": two_outer_scales(nvfp4("", ".scale", ".scale2"), True)}, None),
        ("ernie4_5_vl_moe", {EXPERTS: nvfp4()}, None),
        ("gpt_oss", {STACKS: turned(STACKED_NVFP4, parts_too=True)}, False),
        ("gpt_oss", {STACKS: turned(two_outer_scales(STACKED_NVFP4, True), parts_too=False)}, True),
    ],
)
def test_four_bit_experts_keep_their_values_in_any_layout(name, encoders, halves, tmp_path):
    makers = {"qwen3_vl": lambda _: qwen3_vl()} | dict.fromkeys(("step3p7", "inkling", "ernie4_5_vl_moe"), of_family)
    model = makers.get(name, lambda name: tiny(name, "cpu"))(name)
    quantized(model, tmp_path, encoders, None, save_original_format=name != "qwen3_moe" or STACKS not in encoders)
    for layer in expert_layers(assert_keeps_the_values(tmp_path)):
        up = getattr(layer, state_of(layer).names[0])
        assert halves is None or (up.outer_scale.ndim, layer.down_proj.outer_scale.ndim) == (1 + halves, 1)


def test_nvfp4_keeps_its_bytes_whatever_the_recipe_and_the_dtype(tmp_path):
    quantized(tiny("qwen3_moe", "cpu"), tmp_path, {UP: louder(nvfp4()), r"(gate|down)_proj\.weight$": nvfp4()}, None)
    tensors, weight = (
        stored(tmp_path),
        load(tmp_path, "mxfp4", dtype="float16").model.layers[1].mlp.experts.gate_up_proj,
    )
    for field, end in (("codes", ""), ("scales", "_scale"), ("outer_scale", "_scale_2")):
        parts = [tensors[LAST_UP.replace("up", role) + end].flatten() for role in ("gate", "up")]
        assert same_bytes(getattr(weight, field)[3].flatten().view(torch.uint8), torch.cat(parts).view(torch.uint8))


def test_gpt_oss_s_mxfp4_is_exact_or_names_the_tensor(tmp_path):
    gpt_oss_in_mxfp4(tmp_path)
    before = assert_keeps_the_values(tmp_path).model.layers[1].mlp.experts.down_proj.dequantize()

    def shrink(tensors):
        tensors["model.layers.1.mlp.experts.down_proj_scales"][2, 5] -= 30

    rewrite(tmp_path, shrink)
    with pytest.raises(ValueError, match=r"expert 2 \(model\.layers\.1.*down_proj_blocks in .* allow_rounding=True"):
        load(tmp_path)
    before[2, 5] = 0
    assert torch.equal(load(tmp_path, allow_rounding=True).model.layers[1].mlp.experts.down_proj.dequantize(), before)


def mixed_parts(folder):
    quantized(tiny("qwen3_moe", "cpu"), folder, {GATE: fp8((0, 0)), r"(up|down)_proj\.weight$": nvfp4()}, None)


def alternating_scales(folder):
    quantized(tiny("gpt_oss", "cpu"), folder, {STACKS: turned(two_outer_scales(STACKED_NVFP4, True), False)}, None)


@pytest.mark.parametrize(
    ("make", "message"), [(alternating_scales, "alternate between two"), (mixed_parts, "are FP8 and NVFP4")]
)
def test_codes_that_cannot_be_kept_are_rounded_only_on_request(make, message, tmp_path, monkeypatch):
    make(tmp_path)
    if make is alternating_scales:
        monkeypatch.setattr("moedist.hf.registry.name_of_activation", lambda *_: None)
    with pytest.raises(ValueError, match=message):
        load(tmp_path)
    got, want = (experts_of(each) for each in (load(tmp_path, allow_rounding=True), moedist.freeze(wide(tmp_path))))
    for name in want:
        assert_same(got[name].gate_up_proj.state_dict(), want[name].gate_up_proj.state_dict())


def test_the_default_recipe_goes_by_the_sizes_and_unquantized_layers_stay_wide(tmp_path):
    bf16, w4a8 = Recipe.named("bf16"), Recipe.named("nvfp4_w4a8")
    want = quantized(tiny("qwen3_moe", "cpu"), tmp_path, {r"layers\.1.*" + EXPERTS: nvfp4()}, None)
    model = load(tmp_path)
    assert recipes_of(model) == [(False, False, bf16), (True, True, w4a8)]
    assert same_bytes(model.model.layers[0].mlp.experts.down_proj, want["model.layers.0.mlp.experts.down_proj"])
    assert recipes_of(load(tmp_path, "nvfp4", bf16_layers=[-1])) == [(True, True, Recipe()), (False, False, bf16)]
    tiny(intermediate_size=40).save_pretrained(odd := tmp_path / "odd")
    model = load(odd)
    assert recipes_of(model) == [(True, False, bf16)] * 2
    assert_same(model.state_dict(), moedist.freeze(wide(odd, "bf16")).state_dict())
    for options, message in (
        ({"recipe": "nvfp4"}, "intermediate_size=40"),
        ({"frozen": "yes"}, "frozen='yes'"),
        ({"frozen": False, "allow_rounding": True}, "pass frozen=True"),
    ):
        with pytest.raises(ValueError, match=message):
            load(odd, **options)


def test_tied_experts_are_held_once(tmp_path):
    of_family("diffusion_gemma").save_pretrained(tmp_path)
    model, want = load(tmp_path), moedist.freeze(wide(tmp_path))
    assert_same(model.state_dict(), want.state_dict())
    for each in (model, want):
        weights = [module for module in each.modules() if isinstance(module, FrozenWeight)]
        assert 2 * len({weight.tiles for weight in weights}) == len(weights)
    name, master = next(iter(experts_of(wide(tmp_path)).items()))
    partly = load(tmp_path, bf16_layers=[name])
    assert same_bytes(partly.get_submodule(name).down_proj, master.down_proj)
    assert_same(*({k: v for k, v in each.state_dict().items() if name not in k} for each in (partly, want)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pattern", "encoder"),
    [(EXPERTS, lambda weight: ({"": weight}, weight)), (EXPERTS, mxfp4()), (STACKS, nvfp4())],
    ids=["plain", "mxfp4", "nvfp4 stacks"],
)
def test_loading_holds_no_wide_copy_of_a_layer(pattern, encoder, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # the profiler sees only this thread
    sizes = {"num_experts": 64, "moe_intermediate_size": 128, "hidden_size": 128, "num_hidden_layers": 1}
    model = tiny("qwen3_moe", "cpu", **sizes)
    quantized(model, tmp_path, {pattern: encoder}, None, save_original_format=pattern != STACKS)
    peak, loaded = peak_of(lambda: load(tmp_path, dtype=torch.bfloat16, device="cpu"))
    result, layer = sum(value.nbytes for value in loaded.parameters()), 64 * 3 * 128 * 128 * 2
    mapped = (tmp_path / "model.safetensors").stat().st_size  # the allocator counts the file's mapping too
    assert result <= peak - mapped < result + layer / 4 and result < layer / 3


def _load(mesh, folders, faulty):
    reads, results = recorded_reads(), []
    for folder in folders:
        reads.clear()
        state = {name: whole(value) for name, value in load(folder, mesh=mesh).state_dict().items()}
        results.append((state, sum(value.nbytes for name, value in reads if is_routed(name))))
    with pytest.raises(ValueError, match=rf"{LAST_UP} in .* holds NaN"):
        load(faulty, mesh=mesh)
    for name, problem in ("absent", "is not a folder"), ("config alone", "safetensors"):  # on the second rank's node
        with pytest.raises(ValueError, match=problem):
            load(faulty.with_name(name) if mesh.get_rank() else folders[0], mesh=mesh)
    return results


@pytest.mark.slow
def test_each_rank_packs_only_its_own_experts_and_all_agree(tmp_path):
    *folders, faulty = (tmp_path / name for name in ("plain", "mxfp4", "one expert has halves", "tied", "faulty"))
    tiny("gpt_oss").save_pretrained(folders[0])
    gpt_oss_in_mxfp4(folders[1])
    moedist.hf.convert(model := tiny("qwen3_moe"))
    moedist.hf.save_pretrained(model, folders[2], "modelopt")
    rewrite(folders[2], lambda tensors: tensors.update({f"{LAST_UP}_scale_2": torch.tensor(0.5)}))
    of_family("diffusion_gemma").save_pretrained(folders[3])
    tiny("qwen3_moe").save_pretrained(faulty)
    rewrite(faulty, lambda tensors: tensors[LAST_UP].fill_(torch.nan))
    shutil.copytree(folders[0], tmp_path / "config alone", ignore=shutil.ignore_patterns("*.safetensors"))
    for rank in on_ranks(2, _load, folders, faulty):
        for folder, (state, count) in zip(folders, rank, strict=True):
            assert_same(state, load(folder).state_dict())
            own = {name: value for name, value in stored(folder).items() if "input_scale" not in name}
            assert count == sum(value.nbytes for name, value in own.items() if is_routed(name)) // 2
        assert [rank[2][0][f"model.layers.{n}.mlp.experts.gate_up_proj.outer_scale"].ndim for n in (0, 1)] == [1, 2]


def test_a_recipe_that_frozen_weights_cannot_follow_is_refused(tmp_path):
    tiny("qwen3_moe").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="frozen weights are NVFP4"):
        load(tmp_path, Recipe(name="mxfp4", matmul="fp4"))

"""Load statistics and the replay of routings, on converted models."""

import contextlib
import copy
import importlib
import pickle

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import moedist
from moedist import balance_stats, record_routing, replay_routing, update_balance
from moedist.router import bitmap_to_bytemap, bitmap_to_indices, indices_to_bitmap
from tests.hf.models import DEEPSEEK, E, H, I, step, tiny, tokens, transformers
from tests.parallel.problems import whole
from tests.ranks import on_ranks
from tests.sides import BEST_DEVICE, all_same, error, needs_gpu, same_bytes, within

LAYERS = ["model.layers.0.mlp", "model.layers.1.mlp"]
PAIRS = 2 * 12 * 2  # of `tokens()`, in one layer


def converted(family="qwen3_moe", **settings):
    moedist.hf.convert(model := tiny(family, **settings), "bf16")
    return model


def drawn(*leading, experts=E, seed=0):
    """A bitmap of any two experts for each token."""
    scores = torch.rand(*leading, experts, generator=torch.Generator().manual_seed(seed))
    return indices_to_bitmap(scores.topk(2).indices, experts).to(BEST_DEVICE)


def others(seed=0):
    return {name: drawn(2, 12, seed=2 * seed + at) for at, name in enumerate(LAYERS)}


def loads(model, **options):
    return [each.tokens_per_expert for each in balance_stats(model, **options).values()]


def loads_of(bitmaps):
    return [bitmap_to_bytemap(bitmap, E).sum((0, 1)) for bitmap in bitmaps.values()]


def block_of(family, name, **settings):
    """One converted block with random weights, of a family that is not among the tests' whole models."""
    config = transformers.AutoConfig.for_model(family, hidden_size=H, num_attention_heads=2, **settings)
    module = getattr(getattr(transformers.models, family), f"modeling_{family}")
    block = getattr(module, name)(config)
    for parameter in block.parameters():
        torch.nn.init.normal_(parameter, std=0.1)
    moedist.hf.convert(block.to(BEST_DEVICE).eval(), "bf16")
    return block


def deepseek_v2():
    groups = DEEPSEEK | {"topk_method": "group_limited_greedy", "routed_scaling_factor": 2.5}
    return block_of("deepseek_v2", "DeepseekV2Moe", num_experts_per_tok=2, **groups)


def last_block(family, **settings):
    return lambda: converted(family, **settings).model.layers[-1].mlp


def normalized(scores):
    return scores / scores.sum(1, keepdim=True)


# Each family's block, and its weights from the logits and the indices.
RULES = {
    "softmax first": (last_block("qwen3_moe"), lambda z, index: z.softmax(1).gather(1, index)),
    "softmax last": (last_block("gpt_oss"), lambda z, index: z.gather(1, index).softmax(1)),
    "bias and groups": (last_block("deepseek_v3"), lambda z, index: 2.5 * normalized(z.sigmoid().gather(1, index))),
    "one group": (last_block("glm4_moe", n_group=1), lambda z, index: normalized(z.sigmoid().gather(1, index))),
    "weights from masked scores": (deepseek_v2, lambda z, index: 2.5 * z.softmax(1).gather(1, index)),
}


@pytest.mark.parametrize("rule", RULES)
def test_any_choice_is_weighed_by_the_family_s_rule_and_gives_the_router_its_gradient(rule):
    block, weigh = RULES[rule][0](), RULES[rule][1]
    router, x, bitmap = getattr(block, "gate", None) or block.router, torch.randn(3, 7, H).to(BEST_DEVICE), drawn(3, 7)

    def results(y):
        return [y, *torch.autograd.grad(y, [router.weight, block.experts.down_proj], x)]

    with replay_routing(block, {"": bitmap}):
        y = block(x)
    flat, index = x.flatten(0, 1), bitmap_to_indices(bitmap.flatten(0, 1), 2)
    want = block.experts(flat, index, weigh(F.linear(flat, router.weight, getattr(router, "bias", None)), index))
    want = want.view_as(x) + (block.shared_experts(x) if hasattr(block, "shared_experts") else 0)
    assert within(1e-5, results(y[0] if isinstance(y, tuple) else y), results(want))


@pytest.mark.parametrize("family", ["mixtral", "deepseek_v3"])
def test_a_model_s_own_choice_gives_its_own_bits(family):
    model, ids = converted(family), tokens()
    with record_routing(model) as bitmaps:
        want = step(model, ids)
    with replay_routing(model, bitmaps):
        assert all_same(step(model, ids).values(), want.values())
    assert not any("forward" in vars(each) or each._forward_pre_hooks for each in model.modules())


@pytest.mark.parametrize("frozen", [False, True], ids=["plain", "frozen with adapters"])
def test_a_generation_is_recorded_and_imposed_on_a_training_step(frozen):
    model = converted()
    if frozen:
        moedist.add_adapters(moedist.freeze(model), rank=4)
    with torch.inference_mode(), record_routing(model) as bitmaps:
        ids = model.generate(tokens()[:, :8], max_new_tokens=4, do_sample=False)
    ids = ids.clone()
    assert list(bitmaps) == LAYERS and bitmaps[LAYERS[0]].shape == (2, 11, 1)
    with torch.no_grad(), record_routing(model) as at_once:
        model(ids[:, :-1])
    compared = LAYERS[:1] if frozen else LAYERS  # a GPU takes other kernels for frozen experts with few tokens
    assert all(same_bytes(bitmaps[name], at_once[name]) for name in compared) and not any(
        load.any() for load in loads(model)
    )

    gates = [layer.mlp.gate.weight for layer in model.model.layers]
    for weight in gates:
        torch.nn.init.normal_(weight.requires_grad_(), std=0.1)
    padded = {name: F.pad(bitmap, (0, 0, 0, 1)) for name, bitmap in bitmaps.items()}  # the last token was not routed
    with replay_routing(model, padded), record_routing(model) as taken:
        step(model, ids)
    assert all_same(taken.values(), padded.values()) and all(weight.grad.any() for weight in gates)
    assert all_same(loads(model), loads_of(padded))


def test_a_choice_of_no_expert_is_recorded_and_replayed():
    if "longcat_flash" not in importlib.import_module("harness.families").families():
        pytest.skip("this transformers has LongCat outside its experts registry")
    sizes = {"n_routed_experts": 8, "zero_expert_num": 4, "moe_topk": 2, "expert_ffn_hidden_size": I}
    block, x = block_of("longcat_flash", "LongcatFlashMoE", **sizes), torch.randn(2, 9, H).to(BEST_DEVICE)
    with record_routing(block) as bitmaps:
        block(x[:, :4]), block(x[:, 4:])
    assert same_bytes(bitmaps[""].flatten(0, 1), indices_to_bitmap(block.router(x)[2], 12))
    index = bitmap_to_indices((bitmap := drawn(2, 9, experts=12)).flatten(0, 1), 2)
    with replay_routing(block, {"": bitmap}):
        y = block(x)
    x = x.flatten(0, 1)
    weights = block.router.classifier(x).softmax(1).gather(1, index) * block.router.routed_scaling_factor
    assert error(y.flatten(0, 1), block.experts(x, index, weights) + x * (weights * (index >= 8)).sum(1, True)) < 1e-5


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_counts_and_records_once_and_replays_twice(reentrant):
    model, bitmaps = converted(), others()
    with replay_routing(model, bitmaps):
        want = step(model, tokens())
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with replay_routing(model, bitmaps), record_routing(model) as taken, moedist.accumulate(model, 1):
        got = step(model, tokens())
    assert within(1e-5, got.values(), want.values()) and all_same(taken.values(), bitmaps.values())
    assert all_same(loads(model), [2 * load for load in loads_of(bitmaps)])

    def under(bitmaps):
        return replay_routing(model, bitmaps) if bitmaps else contextlib.nullcontext()

    for first, second in ((bitmaps, None), (None, bitmaps), (bitmaps, others(1))):
        with under(first):
            loss = model(tokens(), labels=tokens()).loss
        with under(second), pytest.raises(RuntimeError, match="same block"):
            loss.backward()


@pytest.mark.slow
def test_compiled_blocks_count_in_one_graph_and_record_and_replay_beside_it():
    torch.compiler.reset()
    model, plain, graphs = converted(), converted(), []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    for layer in model.model.layers:
        layer.mlp.compile(backend=backend)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    with record_routing(plain) as own:
        want = step(plain, tokens())
    assert within(1e-5, step(model, tokens()).values(), want.values())
    assert len(graphs) == 1 and all_same(loads(model, reset=True), loads_of(own))
    with replay_routing(model, others()), replay_routing(plain, others()), record_routing(model) as taken:
        assert within(1e-5, step(model, tokens()).values(), step(plain, tokens()).values())
    assert all_same(taken.values(), others().values()) and all_same(loads(model), loads_of(taken))
    assert within(1e-5, step(model, tokens()).values(), want.values())


@needs_gpu
def test_torch_compile_s_cuda_graphs_count_each_step_once():
    torch.compiler.reset()
    blocks = [converted().train().model.layers[0].mlp for _ in range(2)]
    compiled = torch.compile(blocks[0], mode="reduce-overhead", fullgraph=True)
    with torch._inductor.config.patch({"triton.cudagraph_or_error": True}):
        for x in torch.randn(4, 2, 12, H, device="cuda"):
            torch.compiler.cudagraph_mark_step_begin()
            for block in (compiled, blocks[1]):
                block(x.clone()).sum().backward()
                block.zero_grad()
    assert all_same(*map(loads, blocks)) and loads(blocks[0])[0].sum() == 4 * PAIRS


def test_copies_keep_the_counts_and_are_not_replayed():
    model = converted()
    want = step(model, tokens())["logits"]
    with replay_routing(model, others()):
        copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    for each in copies:
        assert all_same(loads(each), loads(model)) and same_bytes(step(each, tokens())["logits"], want)
        assert [load.sum() for load in loads(each)] == [2 * PAIRS] * 2


def test_the_router_s_bias_moves_only_by_a_given_rate():
    model = converted("deepseek_v3")
    biases = [layer.mlp.gate.e_score_correction_bias for layer in model.model.layers[1:]]
    before = [bias.clone() for bias in biases]
    step(model, tokens(1))
    update_balance(model)
    assert all_same(biases, before)
    with record_routing(model) as bitmaps:
        step(model, tokens())
    update_balance(model, rate=0.01)
    want = [bias + 0.01 * (PAIRS / E - load).sign() for bias, load in zip(before, loads_of(bitmaps), strict=True)]
    assert all_same(biases, want) and not all_same(biases, before)
    with pytest.raises(
        ValueError, match=r"gate.e_score_correction_bias of model.layers.1.mlp, which is torch.bfloat16"
    ):
        update_balance(model.bfloat16(), rate=0.01)
    with pytest.raises(ValueError, match="model has none"):
        update_balance(converted(), rate=0.01)


def test_what_cannot_be_replayed_is_refused_by_name():
    model, ids, bitmaps = converted(), tokens(), others()
    partial = bitmaps[LAYERS[0]].clone()
    partial[0, 0] = 1
    for wrong, message in (
        (bitmaps[LAYERS[0]][:, 1:], r"layers.0.mlp is torch.uint8 \(2, 11, 1\).*\(2, 12, 1\)"),
        (bitmaps[LAYERS[0]].view(12, 2, 1), r"\(12, 2, 1\).*\(2, 12, 1\)"),
        (bitmaps[LAYERS[0]].long(), "torch.int64"),
        (bitmaps[LAYERS[0]] << 4, "layers.0.mlp: .*expert 7"),
        (torch.full_like(partial, 0b111), "layers.0.mlp: .* for 3 of its experts"),
        (partial, "layers.0.mlp: .*fewer than 2 bits"),
        (None, "no tensor for model.layers.0.mlp"),
    ):
        with pytest.raises(ValueError, match=message), replay_routing(model, bitmaps | {LAYERS[0]: wrong}):
            model(ids)
    assert same_bytes(model(ids).logits, converted()(ids).logits)

    with pytest.raises(ValueError, match="cannot follow beam search"), record_routing(model):
        model.generate(ids, num_beams=2, max_new_tokens=2)
    assert len(model.generate(ids, num_beams=2, max_new_tokens=2)) == 2

    model.model.layers[1] = model.model.layers[0]
    with pytest.raises(ValueError, match=r"layers.0.mlp: it runs more than once"), record_routing(model):
        model(ids, use_cache=False)
    block = block_of("phimoe", "PhimoeSparseMoeBlock", intermediate_size=I, num_local_experts=E)
    with pytest.raises(ValueError, match=r"no call of torch\.topk"), replay_routing(block, {"": drawn(2, 5)}):
        block(torch.randn(2, 5, H).to(BEST_DEVICE))


def test_peft_s_wrappers_around_the_experts_change_no_name():
    peft, model = pytest.importorskip("peft"), converted()
    with replay_routing(model, others()):
        want = model(tokens()).logits
    targets = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["q_proj"], target_parameters=targets))
    with replay_routing(model, others()):
        assert error(model(tokens()).logits, want) < 1e-5
    assert all_same(loads(model), [2 * load for load in loads_of(others())])


def with_biases():
    """Some families' bias is a parameter, which FSDP shards."""
    model = converted()
    for layer in model.model.layers:
        layer.mlp.expert_bias = torch.nn.Parameter(torch.zeros(1, E, device=BEST_DEVICE), requires_grad=False)
    return model


def _on_shards(mesh, folder):
    results = []
    for wrapper in ("ddp", "fsdp"):
        moedist.shard_experts(model := with_biases(), mesh)
        model.gradient_checkpointing_enable({"use_reentrant": False})
        if wrapper == "fsdp":
            for each in (*model.model.layers, model):
                fully_shard(each, mesh=mesh, ignored_params=set(moedist.expert_parameters(model)))
        wrapped = DistributedDataParallel(model) if wrapper == "ddp" else model
        with replay_routing(wrapped, others(dist.get_rank())):
            got = step(wrapped, tokens(dist.get_rank()))
        results.append(({name: whole(value) for name, value in got.items()}, loads(wrapped, over_ranks=True)))
        update_balance(wrapped, rate=1)
        for layer, load in zip(model.model.layers, results[-1][1], strict=True):
            assert same_bytes(whole(layer.mlp.expert_bias).cpu()[0], (2 * PAIRS / E - load).sign().cpu())
    dcp.save({"run": moedist.TrainingState(model, torch.optim.SGD(model.parameters()))}, checkpoint_id=folder)

    # As stages of a pipeline would, the ranks have layers of the same names that count apart.
    moedist.set_balance_group(model := converted(), dist.new_subgroups(1)[0])
    with replay_routing(model, bitmaps := others(dist.get_rank())):
        step(model, tokens())
    state = moedist.TrainingState(model, torch.optim.SGD(model.parameters()))
    state.load_state_dict(state.state_dict())
    assert all_same(loads(model), loads_of(bitmaps))
    return results


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_sharded_models_replay_and_their_counts_resume_on_one_rank(tmp_path):
    ranks, model, steps = on_ranks(2, _on_shards, tmp_path), converted(), []
    for rank in range(2):
        with replay_routing(model, others(rank)):
            steps.append(step(model, tokens(rank)))
    counts = [load.cpu() for load in loads(model)]
    for gradients, got in (each for rank in ranks for each in rank):
        assert all_same(got, counts)
        for name in gradients.keys() - {"logits"}:
            assert error(gradients[name], (steps[0][name] + steps[1][name]) / 2) < 1e-5, name
    model = with_biases()
    dcp.load({"run": moedist.TrainingState(model, torch.optim.SGD(model.parameters()))}, checkpoint_id=tmp_path)
    assert all_same([load.cpu() for load in loads(model)], counts)

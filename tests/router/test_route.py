import hypothesis
import hypothesis.strategies as st
import pytest
import torch
import torch.nn.functional as F

from moedist import RouterConfig
from moedist.config import SCORE_FUNCTIONS
from moedist.router import bitmap_to_bytemap, bytemap_to_bitmap, route
from moedist.router.topk import top_k_forward, weigh, weights_backward
from tests import golden
from tests.sides import WIDTHS, error, kernel_and_reference, same_bytes

SIGMOID, SQRTSOFTPLUS = RouterConfig(score_function="sigmoid"), RouterConfig(score_function="sqrtsoftplus")
RULES = {
    "softmax": RouterConfig(),
    "groups": RouterConfig(num_groups=3, group_topk=2),
    "pre_softmax": RouterConfig(use_pre_softmax=True, num_groups=3, group_topk=2, group_score_width=1),
    "sigmoid": RouterConfig(score_function="sigmoid", num_groups=3, group_topk=2, expert_bias=True),
    "sqrtsoftplus": RouterConfig(score_function="sqrtsoftplus", expert_bias=True),
}
each_rule = pytest.mark.parametrize("config", RULES.values(), ids=RULES)


def chosen(routing):
    return [row.nonzero().flatten().tolist() for row in bitmap_to_bytemap(routing.bitmap, routing.num_experts)]


def with_zero_bias(logits, top_k, config):
    return route(logits, top_k, config, expert_bias=logits.new_zeros(logits.shape[1]) if config.expert_bias else None)


@golden.cases("router", lambda case: case["kind"] == "topk")
def test_matches_megatron_and_transformers(case, device):
    want = golden.load(case, device)
    logits, where = want["logits"].requires_grad_(), want["routing_map"]
    routing = route(logits, case["args"]["topk"], golden.rule(case), expert_bias=want.get("expert_bias"))
    routing.weights.backward(want["grad_probs"][where].view_as(routing.weights))
    assert torch.equal(routing.bitmap, want["bitmap"].view_as(routing.bitmap))
    golden.assert_close(routing.weights.flatten(), want["probs"][where])
    golden.assert_close(logits.grad, want["grad_logits"])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(("experts", "top_k"), [(1, 1), (7, 7), (256, 8), (2048, 32)])
def test_kernel_matches_reference_on_logits_full_of_ties(experts, top_k, dtype):
    logits = (torch.randn(5, experts) * 4).round().to(dtype) / 4
    got, want = kernel_and_reference(top_k_forward, logits, top_k, RouterConfig())
    assert torch.equal(got[0], want[0])
    assert error(got[1], want[1]) < 1e-6


@st.composite
def problems(draw):
    function = draw(st.sampled_from(SCORE_FUNCTIONS))
    groups, size = draw(st.sampled_from([(1, 5), (2, 8), (3, 16), (4, 3), (5, 13), (8, 32), (9, 1), (33, 62)]))
    winners = draw(st.integers(1, min(groups, 4)))
    config = RouterConfig(
        score_function=function,
        use_pre_softmax=function == "softmax" and draw(st.booleans()),
        normalize=draw(st.sampled_from([None, True, False])),
        scaling_factor=draw(st.sampled_from([1.0, 2.5, -0.5])),
        num_groups=groups,
        group_topk=winners,
        group_score_width=draw(st.integers(1, min(size, 3))),
        expert_bias=function != "softmax" and draw(st.booleans()),
    )
    return config, groups * size, draw(st.integers(1, min(winners * size, 32))), draw(st.booleans())


def obvious(logits, top_k, config, bias):
    """Dense weights by autograd in float64, and the map."""
    scores = {"softmax": logits.softmax(1), "sigmoid": logits.sigmoid(), "sqrtsoftplus": F.softplus(logits).sqrt()}
    scores = scores[config.score_function]
    keys = logits if config.score_function == "softmax" and not config.use_pre_softmax else scores
    runs = (keys if bias is None else keys + bias).unflatten(1, (config.num_groups, -1))
    totals = runs.topk(config.group_score_width).values.sum(-1)
    lost = totals < totals.topk(config.group_topk).values[:, -1:]
    keys = runs.masked_fill(lost[..., None], -torch.inf).flatten(1)
    where = keys >= keys.topk(top_k).values[:, -1:]
    by_default = not config.use_pre_softmax and (config.score_function == "softmax" or top_k > 1)
    normalize = by_default if config.normalize is None else config.normalize
    return config.scaling_factor * scores * where / ((scores * where).sum(1, keepdim=True) if normalize else 1), where


@hypothesis.given(problems())
def test_any_rule_on_both_sides_matches_float64(problem):
    config, experts, top_k, dense = problem
    torch.manual_seed(experts + top_k)
    logits, grad = 2 * torch.randn(3, experts), torch.randn(3, experts)
    bias = torch.randn(experts) * 0.2 if config.expert_bias else None
    exact = logits.double().requires_grad_()
    want, where = obvious(exact, top_k, config, bias)
    want.backward(grad.double())
    want, grad = (part if dense else part[where].view(3, top_k) for part in (want, grad))
    for bitmap, weights in kernel_and_reference(top_k_forward, logits, top_k, config, bias, dense):
        assert torch.equal(bitmap, bytemap_to_bitmap(where))
        assert error(weights, want) < 1e-6
    for got in kernel_and_reference(weights_backward, logits, bitmap, grad, top_k, config, dense):
        # One normalised weight is a constant, so the error is measured against the incoming gradient too.
        assert (got - exact.grad).norm() < 1e-5 * exact.grad.norm() + 1e-7 * grad.norm()


@pytest.mark.parametrize("experts", WIDTHS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_tile_shape_puts_each_weight_in_its_slot(experts, dtype):
    logits, grad = torch.randn(5, experts).to(dtype), torch.randn(5, 5)
    got, (bitmap, weights) = kernel_and_reference(top_k_forward, logits, 5, SIGMOID)
    assert same_bytes(got[0], bitmap) and error(got[1], weights) < 1e-6
    assert error(kernel_and_reference(weigh, logits, bitmap, 5, SIGMOID)[0], weights) < 1e-6
    limit = 1e-5 if dtype == torch.float32 else 2**-8
    assert error(*kernel_and_reference(weights_backward, logits, bitmap, grad, 5, SIGMOID, False)) < limit


def test_ties_go_to_the_lowest_index(device):
    logits = torch.tensor([[1, 1, 1, 1, 1], [-0.0, -1, 0, -0.0, 0], [0, 2, 1, 2, 2]], device=device)
    assert chosen(route(logits, 2)) == [[0, 1], [0, 2], [1, 3]]


@each_rule
def test_equal_logits_choose_the_first_experts_on_every_device(config, device):
    logits = torch.linspace(-4, 4, 23, device=device)[:, None].repeat(1, 39)
    assert chosen(with_zero_bias(logits, 4, config)) == [[0, 1, 2, 3]] * 23


@each_rule
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rows_that_are_not_finite_set_k_bits_and_spoil_no_other_row(config, dtype, device):
    logits = torch.randn(6, 12, device=device, dtype=dtype)
    logits[0], logits[1], logits[2], logits[3, 7], logits[4, 1:] = (
        torch.nan,
        torch.inf,
        -torch.inf,
        torch.nan,
        -torch.inf,
    )
    routing = with_zero_bias(logits, 4, config)
    assert [len(row) for row in chosen(routing)] == [4] * 6
    assert routing.weights[3].isnan().all()
    assert torch.equal(routing.weights[5], with_zero_bias(logits.nan_to_num(0, 0, 0), 4, config).weights[5])


@pytest.mark.parametrize("config", [SIGMOID, SQRTSOFTPLUS], ids=["sigmoid", "sqrtsoftplus"])
def test_scores_are_not_rounded_to_the_logits_dtype_before_the_choice(config, device):
    logits = torch.tensor([[8, 8.0625, 8.125, 8.1875]], device=device).bfloat16()  # in bf16, scores would tie
    bias = torch.full((4,), 64.0, device=device)
    assert chosen(route(logits, 1, config, expert_bias=bias)) == [[3]]


def test_losing_groups_stay_out_when_the_bias_makes_every_score_negative(device):
    logits, bias = torch.randn(9, 16, device=device), torch.full((16,), -2.0, device=device)
    logits[:, 8:12] += 10
    config = RouterConfig(score_function="sigmoid", num_groups=4, group_topk=1)
    assert chosen(route(logits, 4, config, expert_bias=bias)) == [[8, 9, 10, 11]] * 9


def test_the_bias_moves_the_choice_but_not_the_weights_and_has_no_gradient(device):
    logits = torch.tensor([[3.0, 2, 1, 0]], device=device, requires_grad=True)
    bias = torch.tensor([0, 0, 0, 5.0], device=device, requires_grad=True)
    routing = route(logits, 2, RouterConfig(score_function="sigmoid", normalize=False), expert_bias=bias)
    routing.weights.sum().backward()
    assert error(routing.weights, logits[:, [0, 3]].sigmoid()) < 1e-6
    assert bias.grad is None


@pytest.mark.parametrize("config", [SIGMOID, SQRTSOFTPLUS], ids=["sigmoid", "sqrtsoftplus"])
def test_gradients_stay_finite_at_extreme_logits(config, device):
    logits = torch.tensor([[-120.0] * 3, [-120, -1e4, 1], [1e4, 120, -3e38]], device=device, requires_grad=True)
    weights = route(logits, 3, config).weights
    weights.backward(torch.randn_like(weights))
    assert weights.isfinite().all() and logits.grad.isfinite().all()


@each_rule
def test_replaying_a_choice_gives_its_weights_and_gradients(config, device):
    logits, grad = torch.randn(7, 12, device=device, requires_grad=True), torch.randn(7, 3, device=device)
    want = with_zero_bias(logits, 3, config)
    got = route(logits, 3, config, replay=want.bitmap)
    assert same_bytes(got.bitmap, want.bitmap) and error(got.weights, want.weights) < 1e-6
    assert error(*(torch.autograd.grad(side.weights, logits, grad)[0] for side in (got, want))) < 1e-6


@each_rule
def test_replayed_rows_may_have_fewer_bits_or_none(config):
    logits, bitmap = torch.randn(3, 12), torch.tensor([[0, 0], [0b100, 0b1], [0b111, 0]], dtype=torch.uint8)
    got, want = kernel_and_reference(weigh, logits, bitmap, 3, config)
    assert (got != 0).tolist() == [[False] * 3, [True, True, False], [True] * 3]
    assert error(got, want) < 1e-6
    got, want = kernel_and_reference(weights_backward, logits, bitmap, torch.randn(3, 3), 3, config, False)
    assert not got[0].any() and error(got, want) < 1e-5


@each_rule
def test_no_tokens(config, device):
    logits = torch.empty(0, 9, device=device, requires_grad=True)
    routing = with_zero_bias(logits, 3, config)
    routing.weights.sum().backward()
    assert (routing.bitmap.shape, routing.weights.shape, logits.grad.shape) == ((0, 2), (0, 3), (0, 9))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: route(torch.ones(2, 2049), 2), "num_experts=2049.*1 to 2048"),
        (lambda: route(torch.ones(2, 64), 33), "top_k=33.*1 to 32"),
        (lambda: route(torch.ones(2, 4).double(), 2), "torch.float64"),
        (lambda: route(torch.ones(2, 4), 2, {}), "RouterConfig"),
        (lambda: route(torch.ones(2, 4), 2, expert_bias=torch.ones(4)), "cannot go with.*'softmax'"),
        (lambda: route(torch.ones(2, 4), 2, SIGMOID, expert_bias=torch.ones(5)), r"\(5,\).*\(4,\)"),
        (lambda: route(torch.ones(2, 4), 2, RULES["sqrtsoftplus"]), "pass the bias itself"),
        (lambda: route(torch.ones(2, 4), 2, replay=torch.ones(2, 4).bool()), r"torch.uint8 \(2, 1\)"),
        (lambda: route(torch.ones(1, 4), 2, replay=torch.tensor([[7]]).byte()), "3 bits.*k=2"),
        (lambda: route(torch.ones(1, 4), 2, replay=torch.tensor([[16]]).byte()), "past expert 3"),
        (lambda: route(torch.ones(2, 10), 2, RULES["groups"]), "multiple of 3"),
        (lambda: RouterConfig(num_groups=2, group_topk=1, group_score_width=3).check(4, 1), "width=3.*1 to 2"),
        (lambda: RouterConfig(group_score_width=2), "num_groups=None"),
        (lambda: RouterConfig(score_function="relu"), "'relu'.*'sqrtsoftplus'"),
        (lambda: RouterConfig(score_function="sigmoid", use_pre_softmax=True), "needs score_function='softmax'"),
        (lambda: RouterConfig(expert_bias=True), "cannot go with"),
        (lambda: RouterConfig(normalize="off"), "normalize='off'"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()

"""`@recorded` on small functions: what a recording covers, what makes a new one, and when none is used."""

import inspect
import weakref
from dataclasses import dataclass

import pytest
import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

from moedist.gemm.operands.permute import permute
from moedist.runtime import compat
from moedist.runtime.precision import float32_mm
from moedist.runtime.profiling import profile_range
from moedist.runtime.replay import cache, recorded
from moedist.runtime.replay.recording import ambient, is_aligned
from tests.processes import output_of, start
from tests.sides import kernels, same_bytes


@dataclass(frozen=True)
class Box:
    values: Tensor
    rows: int


@dataclass(frozen=True)
class Settings:
    repeats: int


@dataclass
class Holder:
    held: Tensor | None


@pytest.fixture
def device():
    with kernels(replay=True) as device:
        yield device


def counted(function):
    """The recorded function, whose `runs` counts how often its Python has run."""

    def count(*args):
        call.runs += 1
        return function(*args)

    call = recorded(count)
    call.runs, call.recordings = 0, cache.RECORDINGS[count]
    return call


def test_one_recording_serves_every_size_and_address(device):
    def work(box, source, settings):
        rows = permute(box.values[1:], source)
        return Box(rows.repeat(settings.repeats, 1), box.rows + rows.shape[0] // 2), [None, "word"]

    replayed = counted(work)
    for rows, picks in ((5, 9), (300, 4), (16, 32), (3, 3)):
        x, source = torch.randn(rows, 24, device=device), torch.randint(rows - 1, (picks,), device=device).int()
        (got, rest), (want, _) = (each(Box(x, rows), source, Settings(2)) for each in (replayed, work))
        assert same_bytes(got.values, want.values) and got.rows == want.rows and rest == [None, "word"]
        rest.clear()  # the caller's own
    assert replayed.runs == 1


@pytest.mark.parametrize("part", [lambda x: x[:, -1], lambda x: x[0].T[:, :2], lambda x: x[:, 0, 1]])
def test_one_recording_serves_a_slice_of_sequences_of_any_length(part, device):
    def work(x):
        return x.contiguous() + x.stride(0), x + x.stride(-1)

    replayed = counted(work)
    for length in (3, 7, 12):
        x = part(torch.randn(4, length, length * 4, device=device)[..., :8])
        assert all(map(same_bytes, replayed(x), work(x)))
    assert replayed.runs == 1


def test_whatever_the_function_could_tell_apart_gets_its_own_recording(device):
    def work(x, y, factor, settings):
        return (x * factor + y).repeat(settings.repeats, 1) + (x is y) + 2 * is_aligned(x) + 4 * (x.shape[0] > 6)

    replayed, x = counted(work), torch.randint(9, (4, 8), device=device)
    shifted = torch.randint(9, (33,), device=device)[1:].view(4, 8)
    others = x.half(), x[:, :4], x[:1], x[:0], x.T.contiguous().T, shifted, x.repeat(2, 1), x[None, 0].expand(4, 8)
    calls = [(x, x, 2.0, Settings(1))] + [(each, each.clone(), 2.0, Settings(1)) for each in (x, *others)]
    calls += [(x, x, factor, Settings(1)) for factor in (3.0, 2, 1, True)] + [(x, x, 2.0, Settings(2))]
    for args in calls * 2:
        assert same_bytes(replayed(*args), work(*args))
    assert replayed.runs == len(calls)


def test_state_that_is_read_through_ambient_is_never_stale(device):
    state = {"addend": 1}
    work = counted(lambda x: x + ambient(lambda: state["addend"]))
    for state["addend"] in (1, 1, 2, 1):
        assert work(torch.zeros(3, device=device)).tolist() == [state["addend"]] * 3
    assert work.runs == 2


def test_random_ops_draw_anew_and_as_a_plain_call_does(device):
    def work(x):
        torch.rand(2, device=device)
        return x + torch.rand(4, device=device)

    runs = []
    for function in (recorded(work), work):
        torch.manual_seed(3)
        runs.append(torch.stack([function(torch.zeros(4, device=device)) for _ in range(3)]))
    assert same_bytes(*runs) and runs[0].unique().numel() == 12


def test_a_result_that_views_an_argument_shares_its_version(device):
    x = torch.zeros(4, 6, device=device)
    same, *views = recorded(lambda x: (x, x.detach(), x.T[1:], x.view(torch.int32)))(x)
    x.add_(1)
    assert same is x and [compat.version_of(view) for view in views] == [1, 1, 1]
    assert same_bytes(views[1], x.T[1:])


def test_replay_ignores_autocast_and_autograd(device):
    a = torch.randn(5, 7, device=device, requires_grad=True)
    replayed = recorded(lambda a: (a @ a.T, float32_mm(a, a.T)))
    for mode in (torch.autocast(device.type), torch.inference_mode(), torch.enable_grad(), torch.device(device)):
        with mode:
            results = replayed(a)
        assert all(same_bytes(result, a @ a.T) and not result.requires_grad for result in results)


def test_tensors_are_freed_as_early_as_in_a_plain_call_and_none_is_kept(device):
    watched, alive = [], []

    @torch.library.custom_op("moedist_tests::watch", mutates_args=(), schema="(Tensor x) -> ()")
    def watch(x):
        watched.append(weakref.ref(x))

    @torch.library.custom_op("moedist_tests::look", mutates_args=(), schema="(Tensor x) -> ()")
    def look(x):
        alive.append([each() is not None for each in watched])

    for op in (watch, look):
        op.register_fake(lambda x: None)

    @recorded
    def work(boxes, holder):
        first = boxes.pop(0).values + holder.held
        holder.held = None
        watch(first)
        second = first * 2
        look(second)
        return second

    for _ in range(2):
        boxes, holder = [Box(torch.ones(3, device=device), 3) for _ in range(2)], Holder(torch.ones(3, device=device))
        watched[:] = weakref.ref(boxes[0].values), weakref.ref(holder.held)
        last = weakref.ref(boxes[1].values)
        assert work(boxes, holder).tolist() == [4] * 3
        assert alive.pop() == [False] * 3 and holder.held is None and [box.values for box in boxes] == [last()]
        boxes.clear()
        assert last() is None


def test_a_function_or_a_tensor_subclass_among_the_arguments_gets_a_plain_call(device):
    class Marked(Tensor):
        pass

    replayed, x = counted(lambda x, f: x + 1 if f is None else f(x)), torch.ones(3, device=device)
    assert type(replayed(x, None)) is Tensor and type(replayed(x.as_subclass(Marked), None)) is Marked
    assert [replayed(x, lambda x, step=step: x + step)[0].item() for step in range(3)] == [1, 2, 3]
    assert len(replayed.recordings) == 1


def test_beyond_the_bound_calls_are_plain_and_warn(device, monkeypatch):
    monkeypatch.setattr(cache, "MAX_RECORDINGS", 2)
    replayed = recorded(lambda x: x + len(x))
    with pytest.warns(RuntimeWarning, match="without replay.* 2 recordings already"):
        assert [replayed(torch.zeros(n, device=device))[0].item() for n in (2, 3, 4, 3)] == [2, 3, 4, 3]
    assert len(cache.RECORDINGS[replayed.__wrapped__]) == 2


def test_what_cannot_be_recorded_warns_once_and_stays_right(device):
    outside = torch.zeros(3, device=device)
    for work in (lambda x: x + x.sum().item(), lambda x: x + outside):
        replayed = recorded(work)
        with pytest.warns(RuntimeWarning, match="without replay.* recording it failed") as caught:
            for value in (1.0, 2.0):
                x = torch.full((3,), value, device=device)
                outside.add_(1)
                assert same_bytes(replayed(x), work(x))
        assert len(caught) == 1


def test_bad_input_raises_with_its_real_sizes_and_leaves_no_recording(device):
    @counted
    def work(x):
        if x.shape[0] > 4:
            raise ValueError(f"{x.shape[0]} rows")
        return x + 1

    work(torch.ones(3, device=device))
    with pytest.raises(ValueError, match=r"^7 rows$"):
        work(torch.ones(7, device=device))
    assert len(work.recordings) == 1


def test_a_flop_counter_sees_the_ops_and_selective_checkpointing_gets_replays(device):
    replayed, a = counted(lambda a: a @ a), torch.randn(4, 4, device=device, requires_grad=True)
    replayed(a)
    with FlopCounterMode(display=False) as counter:
        replayed(a)
    assert counter.get_total_flops() == 128

    def contexts():
        return create_selective_checkpoint_contexts(lambda *_, **__: CheckpointPolicy.MUST_SAVE)

    checkpoint(lambda a: (a * replayed(a)).sin(), a, use_reentrant=False, context_fn=contexts).sum().backward()
    square = (a @ a).detach()
    assert replayed.runs == 2 and same_bytes(a.grad, (a * square).cos() * square)


def test_a_profiler_sees_the_ranges_and_a_traceback_the_source(device):
    replayed, x = recorded(profile_range("outer")(lambda x: profile_range("inner")(torch.sin)(x))), torch.ones(3)
    replayed(x.to(device))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        replayed(x.to(device))
    (sine,) = (event for event in profile.events() if event.name == "aten::sin")
    assert [sine.cpu_parent.name, sine.cpu_parent.cpu_parent.name] == ["moedist: inner", "moedist: outer"]
    assert "return MISS" in inspect.getsource(cache.RECORDINGS[replayed.__wrapped__][0])


@pytest.mark.slow
def test_the_switch_turns_replay_off():
    code = "from moedist.runtime.replay import cache; print(len(cache.REPLAY_DEVICES))"
    assert output_of(start("-c", code, MOEDIST_REPLAY="0")).strip() == "0"

"""Captured programs give eager's values, strides, mutations and gradients."""

import pytest
import torch
import torch.nn.functional as F
from capture_harness import Evaluated, check

INF, NAN = float("inf"), float("nan")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def leaf(*shape):
    return torch.randn(*shape, requires_grad=True)


def test_views_compose():
    def function(x):
        heads = x.view(2, 6, 3, 4).transpose(1, 2)[:, 1:, ::2]
        windows = x.unfold(1, 3, 2).diagonal(1, 0, 2)
        first, second = x.split([5, 7], -1)
        return heads + 1, windows * 2, first[-1, None].expand(3, 6, 5) - 1, second.mT.reshape(-1), x[1].t()

    check(function, (torch.randn(2, 6, 12),), (torch.randn(3, 12, 6)[1:].mT,))


def test_a_long_chain_of_reshapes_stays_shallow():
    def function(x):
        for step in range(150):
            x = (x.view(6, 10) if step % 2 else x.view(4, 15)).t().t()[:, :].flatten()[:60]
        return x + 1

    check(function, (torch.randn(60),))


def test_integer_division_has_eagers_signs():
    def function(a, b):
        return a // b, a % b, a.div(b, rounding_mode="trunc"), a.fmod(b), a // -4, a**3, a >> 1

    a, b = torch.tensor([13, -13, 13, -13, 0, -(2**31)]), torch.tensor([5, 5, -5, -5, -3, 7])
    check(function, (a, b), (a.int(), b.int()))


def test_special_values_survive():
    def function(a, b):
        return a.maximum(b), a.fmin(b), a // b, a % b, a.hypot(b), a.copysign(b), a.relu(), a.sign(), a**0.5

    values = torch.tensor([NAN, INF, -INF, 0.0, -0.0, 2.0, -0.2, 4.0, 0.4])
    check(function, (values[:, None], values))


def test_promotion_and_wrap_around():
    def function(small, half, flags):
        return (small * small).int(), small + half, half * 0.1, half == 0.1, flags + flags, flags.cumsum(0)

    check(
        function, (torch.tensor([250, 3, 129]).byte(), torch.tensor([0.1, 2, 3]).half(), torch.rand(3) < 0.7)
    )


def test_reductions_of_nothing_and_of_scalars():
    def function(empty, scalar):
        return (
            empty.sum(0),
            empty.prod(0),
            empty.mean(0),
            empty.mT @ empty,
            scalar.argmax(0),
            scalar.cumsum(-1),
        )

    check(function, (torch.empty(0, 3), torch.tensor(-2.75)))


def test_ties_and_running_extremes():
    check(lambda x: (x.argmax(), *x.min(1), *x.cummax(0)), (torch.randint(3, (7, 9)).float(),))


@pytest.mark.parametrize(
    "options",
    [
        {"stride": 2, "padding": 1},
        {"stride": (3, 1), "dilation": 2, "padding": (0, 2), "groups": 2},
    ],
)
def test_convolutions_and_their_gradients(options):
    per_group = 4 // options.get("groups", 1)

    def function(x, weight, bias):
        forward = F.conv2d(x, weight, bias, **options)
        return forward, F.conv_transpose2d(x, weight, bias, output_padding=(1, 0), **options)

    check(function, (leaf(2, 4, 7, 6), leaf(4, per_group, 3, 2), leaf(4)))


def test_pooling_padding_and_their_gradients():
    def function(x):
        return (
            *F.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True),
            F.avg_pool2d(x, 4, 3, 1, ceil_mode=True, count_include_pad=False),
            F.adaptive_avg_pool2d(x, (4, 5)),
            F.adaptive_max_pool2d(x, (2, 5)),
            F.pad(x, (2, 1, 0, 3), "reflect"),
            F.pad(x, (2, -1, 1, 0), "replicate"),
        )

    check(function, (leaf(2, 2, 9, 7),))


def test_max_pool_positions_with_nan_and_minus_infinity():
    image = torch.full((1, 4, 4), -INF)
    image[0, 3, 2:] = NAN
    check(lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True), (image,))


def test_norms_losses_and_their_gradients():
    def function(x, gain, labels):
        normed = F.group_norm(F.layer_norm(x, (6,), gain), 2) + F.batch_norm(x, None, None, training=True)
        return F.cross_entropy(F.gelu(normed).sum(1), labels, ignore_index=2), F.silu(x).logsumexp(1)

    check(function, (leaf(3, 4, 6), leaf(6), torch.tensor([5, 2, 0])))


def test_gathers_and_scatters():
    def function(x, rows, cells, patch):
        return (
            x[rows, :, rows - 3],
            x.gather(0, cells),
            x.index_add(0, rows, patch, alpha=2),
            x.scatter_reduce(0, cells, patch, "mean", include_self=False),
            x.index_put((rows,), patch, accumulate=True),
            x[:1].expand(5, 2, 4).index_fill(0, rows - 3, 7.0),
            x.index_put((x > 0,), torch.tensor(0.5)),
        )

    check(
        function,
        (torch.randn(5, 2, 4), torch.tensor([3, 0, 3]), torch.randint(5, (3, 2, 4)), torch.randn(3, 2, 4)),
    )


@pytest.mark.parametrize(
    ("function", "bad"),
    [
        (lambda x, i: F.embedding(i, x), -1),
        (lambda x, i: x[i], -5),
        (lambda x, i: x[:1].expand(4, 3)[i], 4),
        (lambda x, i: x[:1].index_select(0, i), 1),
        (lambda x, i: x.index_copy_(0, i, torch.ones(1, 3)), 4),
    ],
)
def test_a_bad_index_raises(function, bad):
    torch._dynamo.reset()
    x = torch.zeros(4, 3)
    with pytest.raises(IndexError):
        torch.compile(function, backend=Evaluated())(x, torch.tensor([bad]))
    assert not x.any()


@pytest.mark.parametrize("pieces", [2, 7])
def test_cat(pieces):
    def function(*xs):
        return torch.cat([torch.empty(0), *xs], -2)

    check(function, [torch.randn(2, size % 4, 3) for size in range(1, pieces + 1)])


def test_inputs_are_read_before_they_are_updated():
    def function(previous, state):
        previous[:] = state
        state.sub_(state.flip(1))
        return state[1]

    check(function, (torch.zeros(3, 5), torch.randn(3, 5)))


def test_outputs_alias_as_in_eager():
    def function(x):
        y = x.exp()
        return x * 1, x.clone(), y, y.t()[1:]

    x = torch.randn(3, 4)
    scaled, cloned, whole, part = torch.compile(function, backend=Evaluated())(x)
    assert len({t.untyped_storage().data_ptr() for t in (x, scaled, cloned, whole)}) == 4
    assert part.data_ptr() == whole[0, 1].data_ptr()


def test_an_optimiser_step_has_no_call():
    def step(weight, grad, moment):
        torch._foreach_lerp_([moment], [grad], 0.1)
        scale = torch._foreach_add(torch._foreach_sqrt(torch._foreach_abs([moment])), 1e-3)
        torch._foreach_addcdiv_([weight], [moment], scale, [-0.01])
        return torch._foreach_norm([weight, grad])

    assert not check(step, [torch.randn(3, 4) for _ in range(3)]).calls


def test_dropout_keeps_the_distribution_and_obeys_the_seed():
    compiled = torch.compile(lambda x: F.dropout(x, 0.25), backend=Evaluated(strict=False))
    draws = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        draws.append(compiled(torch.ones(20_000)))
    assert torch.equal(draws[0], draws[1])
    assert not torch.equal(draws[0], draws[2])
    torch.testing.assert_close(draws[0].unique(), torch.tensor([0, 4 / 3]))
    assert (draws[0] == 0).float().mean() == pytest.approx(0.25, abs=0.015)


def test_one_program_serves_every_size():
    def function(x, weight):
        batch, length, _ = x.shape
        hidden = (x.reshape(batch * length, -1) @ weight).view(batch, length, -1).softmax(1)
        padded = F.pad(hidden[:, 1:], (0, 0, 1, 2)) / length**0.5
        return torch.cat([padded, hidden[:, -1:]], 1) + length % 3, hidden.mean(0)

    calls = [(torch.randn(batch, length, 4), torch.randn(4, 6)) for batch, length in ((2, 5), (7, 3), (3, 9))]
    backend = check(function, *calls, dynamic=True)
    assert len(backend.programs) == 1
    assert not backend.calls


def test_a_float_argument_may_change():
    check(lambda x, factor: x * factor, *[(torch.randn(4), factor) for factor in (0.3, 1.25)], dynamic=True)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, rows, source: x.index_put((rows,), source),
        lambda x, rows, source: x.index_copy(0, rows, source),
        lambda x, rows, source: x.select_scatter(source[:, 0], 1, 0),
    ],
)
def test_shapes_that_must_agree_are_guarded(function):
    torch._dynamo.reset()
    compiled = torch.compile(function, backend=Evaluated(), dynamic=True)
    x, rows, source = torch.zeros(4, 3), torch.tensor([3, 1, 0, 2]), torch.randn(4, 3)
    torch.testing.assert_close(compiled(x, rows, source), function(x, rows, source))
    # Dynamo's error, or eager's where Dynamo does not check.
    with pytest.raises((RuntimeError, IndexError)):
        compiled(x, rows, source[:2].clone())


def test_channels_last_inputs_give_eagers_strides():
    def function(x):
        normed = F.group_norm(x, 2), F.layer_norm(x, (6,)), x.softmax(1)
        moved = (
            x.roll(1, 2),
            x.roll((1, 2), (1, 3)),
            x.roll(3),
            F.channel_shuffle(x, 2),
            F.pixel_shuffle(x, 2),
        )
        return *normed, *moved, F.logsigmoid(x), F.interpolate(x, scale_factor=2.0)

    check(function, (torch.randn(2, 4, 5, 6).contiguous(memory_format=torch.channels_last),))


def test_the_bits_of_a_float():
    check(lambda x: (x.view(torch.int32) >> 23) & 255, (torch.randn(5),))


def test_group_norm_with_symbolic_sizes():
    calls = [
        (torch.randn(batch, 6, length), torch.randn(6), torch.randn(6)) for batch, length in ((3, 5), (4, 7))
    ]
    check(lambda x, gain, shift: F.group_norm(x, 2, gain, shift), *calls, dynamic=True)


def test_adamw_has_no_call():
    ours, eagers = (torch.nn.Parameter(torch.ones(3, 4)) for _ in range(2))
    compiled_step = torch.compile(torch.optim.AdamW([ours], lr=0.01).step, backend=Evaluated())
    eager_step = torch.optim.AdamW([eagers], lr=0.01).step
    for _ in range(3):
        ours.grad = torch.randn(3, 4)
        eagers.grad = ours.grad.clone()
        compiled_step()
        eager_step()
    torch.testing.assert_close(ours, eagers)

"""Jagged nested tensors and recurrent layers."""

import pytest
import torch
import torch.nn.functional as F
from against_eager import assert_close, check, compiled, no_fallback, record_plans
from support import relative_error
from torch import nn

import tilewright

pytestmark = no_fallback

WEIGHT = torch.randn(12, 8)
ON_JAGGED = {
    "pointwise": lambda t: torch.where(t > 0, t * 2, 0).sin(),
    "layers": lambda t: F.layer_norm(F.linear(t, WEIGHT).relu(), (12,)),
    "ragged sum": lambda t: t.sum(1),
}


@pytest.mark.parametrize(
    ("name", "gradients"), [("pointwise", True), ("layers", False), ("ragged sum", False)]
)
def test_jagged_tensors(name, gradients, monkeypatch):
    plans, run = record_plans(monkeypatch), compiled(ON_JAGGED[name])
    for offsets in ([0, 2, 7], [0, 4, 5, 9]):
        values = torch.randn(offsets[-1], 8, requires_grad=gradients)
        jagged = torch.nested.nested_tensor_from_jagged(values, torch.tensor(offsets))
        got, want = (x.values() if x.is_nested else x for x in (run(jagged), ON_JAGGED[name](jagged)))
        assert_close(got, want)
        if gradients:
            assert_close(*(torch.autograd.grad(x.sum(), values, retain_graph=True)[0] for x in (got, want)))
    assert plans


LAYERS = {
    "lstm": lambda: nn.LSTM(3, 4, batch_first=True),
    "deep lstm": lambda: nn.LSTM(3, 4, 2, bidirectional=True, bias=False),
    "projections": lambda: nn.LSTM(3, 4, proj_size=2),
    "gru": lambda: nn.GRU(3, 4, bidirectional=True),
    "rnn": lambda: nn.RNN(3, 4, 2, nonlinearity="relu"),
}


class Recurrent(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.layer = LAYERS[name]()

    def forward(self, x):
        return self.layer(x)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("name", LAYERS)
def test_recurrent_inference(name):
    model, x = Recurrent(name).eval(), torch.randn(2, 3, 3)
    with torch.no_grad(), torch._dynamo.config.patch(allow_rnn=True):
        torch.testing.assert_close(compiled(model, fullgraph=True, freeze=True)(x), model(x))
        torch.testing.assert_close(tilewright.compile(model, (x,))(x), model(x))


@pytest.mark.parametrize("name", ["lstm", "gru"])
def test_a_recurrent_layer_under_autocast(name):
    model, x = Recurrent(name), torch.randn(2, 3, 3)
    with torch._dynamo.config.patch(allow_rnn=True), torch.autocast("cpu"):
        got = compiled(model, fullgraph=True)(x)[0]
    for actual, expected in zip(*(outcome(model, y) for y in (got, model(x)[0])), strict=True):
        assert relative_error(actual, expected) < 2 * torch.finfo(torch.bfloat16).eps


def outcome(model, y):
    return y, *torch.autograd.grad(y.sum(), [*model.parameters()])


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("name", LAYERS)
def test_recurrent_gradients(name):
    with torch._dynamo.config.patch(allow_rnn=True):
        check(Recurrent(name), (torch.randn(2, 2, 3),), fullgraph=True)

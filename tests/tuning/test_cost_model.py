import math
import random

import numpy as np
import pytest
import torch
from tuning_harness import MACHINE, instances_of, matmul_kernel

from tilewright.costmodel.features import Analysis
from tilewright.costmodel.model import CostModel
from tilewright.passes.machine import GPU
from tilewright.passes.scheduling import space_of


def analyse(kernel, machine=MACHINE):
    return Analysis(kernel, space_of(kernel, machine), machine)


def test_the_features_of_a_matmul():
    analysis = analyse(matmul_kernel(96, 100, 128))
    columns = [axis.name for axis in analysis.space.axes].index("n")
    tiles = {"block_m": 32, "block_n": 100, "block_k": 128, "vector": columns, "rows": 6, "vectors": 2}
    features = analysis.features({**analysis.space.default, **tiles, "split": 1})
    work = 2 * 96 * 100 * 128
    assert 2 ** features["work"] == pytest.approx(work)
    assert features["balance"] == 3 / 4
    assert features["vector use"] == 100 / 104
    assert features["register pressure"] == 15 / 16
    assert 2 ** features["tile over L1"] == pytest.approx(4 * (32 * 128 + 128 * 100 + 32 * 100) / (32 << 10))
    # Each of the three tasks reads all of the right operand.
    moved = 4 * (96 * 128 + 3 * 128 * 100 + 96 * 100)
    assert 2 ** features["far traffic per work"] == pytest.approx(moved / work)


@pytest.mark.parametrize("machine", [MACHINE, GPU], ids=["cpu", "gpu"])
def test_every_schedule_has_finite_features(machine):
    def model(x, index, image, weight):
        attended = (x @ x.mT).softmax(-1) @ x
        return attended.cumsum(-1), x[index].amax(1), x.sum() + 1, torch.conv2d(image, weight, padding=1)

    inputs = (torch.ones(2, 40, 24), torch.tensor([1, 0, 1]), torch.ones(1, 3, 9, 9), torch.ones(4, 3, 3, 3))
    instances, rng = instances_of(model, *inputs, machine=machine, dynamic=True), random.Random(0)
    assert len(instances) >= 4
    for instance in instances:
        analysis = analyse(instance.kernel, machine)
        for schedule in (analysis.space.sample(rng) for _ in range(10)):
            assert all(map(math.isfinite, analysis.features(schedule).values()))
            assert analysis.seconds(schedule) > 0


def test_what_is_learnt_on_one_kernel_ranks_another():
    def seconds(features):
        return 2 ** features["work"] / features["balance"] / min(features["accumulators"], 8)

    def samples(kernel):
        analysis, rng = analyse(kernel), random.Random(0)
        return [analysis.features(analysis.space.sample(rng)) for _ in range(150)]

    model = CostModel()
    for features in samples(matmul_kernel(96, 256, 128)):
        model.observe("seen", features, seconds(features))
    unseen = samples(matmul_kernel(200, 128, 64))
    labels = min(map(seconds, unseen)) / np.array([seconds(features) for features in unseen])
    scores = model.scores(unseen)
    assert np.corrcoef(scores, labels)[0, 1] > 0.9
    assert labels[np.argmax(scores)] > 0.9

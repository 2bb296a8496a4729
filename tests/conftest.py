import os
import signal

import pytest
import torch

from tilewright.passes import pipeline
from tilewright.support import background

pipeline.verifies = True
background.is_enabled = False
# A shell's background job ignores Ctrl-C, and so would the processes that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["TILEWRIGHT_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
    os.environ.pop("TILEWRIGHT_STORAGE", None)


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    yield
    torch._dynamo.reset()
    torch._dynamo.config.assume_static_by_default = True  # under torch 2.11, racing threads leave it changed
    torch._dynamo.config.automatic_dynamic_shapes = True


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")

import os

import numpy as np
import pytest

# As the command does. Asking torch whether there is a GPU would otherwise start CUDA before the forks.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"


@pytest.fixture(scope="session")
def token_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("tokens") / "tokens.npy"
    np.save(path, np.random.default_rng(0).integers(256, size=1_200_000))
    return path


@pytest.fixture
def data(token_file, out):
    return ["data=tokens", f"data.path={token_file}", "data.vocab_size=256", "data.val_bytes=4096", f"output_dir={out}"]


@pytest.fixture
def small(data):
    """Eager, apart from FlexAttention. One row in a batch lets its probes and evaluations share a compilation."""
    return [*data, "size=micro", "train.seq_len=128", "train.batch_size=1", "train.compile=false"]


@pytest.fixture
def wide(data):
    """The layers of size=124m, since a kernel's shared memory follows from their shape."""
    return [*data, "size=124m", "model.n_layers=4", "train.seq_len=256", "train.batch_size=2"]

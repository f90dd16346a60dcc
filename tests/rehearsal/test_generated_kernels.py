"""What Inductor writes for FlexAttention inside a compiled block. No value is real here, but every address is."""

import re

import pytest
import torch
from stage import ALONE, on_a_card, planned
from torch._inductor.utils import run_and_get_code

from ablate.diagnose.probes import probed_trainer

ROWS, LENGTH, BLOCKS = 2, 384, 3  # FlexAttention's blocks have 128 positions
LISTS_READ = {"forward": ["kv"], "backward": ["kv", "q"]}


def flex_kernels(*overrides):
    """The source of the forward and of the backward kernel of one training step."""
    job, runtime = planned(*overrides)
    assert (runtime.kernel, runtime.compile) == ("flex", True)
    with runtime.applied(), torch.compiler.config.patch(force_disable_caches=True):
        steps = probed_trainer(job, runtime, ALONE).steps(1)
        _, modules = run_and_get_code(next, steps)
    kernels = [kernel for module in modules for kernel in module.split("async_compile.triton(")]
    (forward,) = {kernel for kernel in kernels if "stride_kv_idx_h =" in kernel and "stride_q_idx_h =" not in kernel}
    (backward,) = {kernel for kernel in kernels if "stride_q_idx_h =" in kernel}
    return {"forward": forward, "backward": backward}


def constant(name, kernel):
    (value,) = set(re.findall(rf"^\s*{name} = (\d+)$", kernel, re.MULTILINE))
    return int(value)


@pytest.mark.parametrize(
    "options", ["seed=0", "pattern=sliding attention=mqa position=t5_relative train.activation_checkpointing=true"]
)
@on_a_card
def test_every_row_finds_its_lists_of_blocks(options, corpus, out):
    """A kernel finds a row's lists by the stride of the heads, which Inductor may set to 0 where there is one head."""
    shape = ["size=micro", "model.n_layers=1", f"train.seq_len={LENGTH}", f"train.batch_size={ROWS}"]
    data = ["data=text", f"data.path={corpus}", "data.val_bytes=4096", f"output_dir={out}"]
    settings = ["model.mask_documents=true", "train.compile=true", "train.probe_every=null", *options.split()]
    for direction, kernel in flex_kernels(*shape, *data, *settings).items():
        for side in LISTS_READ[direction]:
            between_blocks = "m" if side == "kv" else "n"
            assert constant(f"stride_{side}_idx_{between_blocks}", kernel) == BLOCKS, direction
            assert constant(f"stride_{side}_idx_h", kernel) == BLOCKS * BLOCKS, direction
            assert constant(f"stride_{side}_num_blks_h", kernel) == BLOCKS, direction
        # With one set of lists for all rows and heads, the strides between rows are only ever multiplied by 0.
        assert (constant("SPARSE_Z", kernel), constant("SPARSE_HQ", kernel)) == (1, 1), direction

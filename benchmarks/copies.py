"""Looking for near copies of the training text: python benchmarks/copies.py [MEGABYTES ...]

The documents are 4 KiB of random letters. A twentieth as much is held out, and every tenth held-out document is a
training document with one byte in 200 changed.
"""

import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np

from ablate.data.near_copies import find_near_copies
from ablate.data.tokens import Shard, Tokens

DOCUMENT = 4096
rng = np.random.default_rng(0)


def documents(count: int) -> np.ndarray:
    text = rng.integers(97, 123, (count, DOCUMENT), np.uint8)
    text[:, 0] = 255
    return text


for megabytes in map(int, sys.argv[1:] or [200, 2000]):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "train.txt")
        with path.open("wb") as file:
            for _ in range(megabytes):
                file.write(documents(2**20 // DOCUMENT).data)
        train = Tokens([Shard(path, np.dtype(np.uint8), 0, path.stat().st_size)], 256)
        held_out = documents(len(train) // 20 // DOCUMENT)
        for index in range(0, len(held_out), 10):
            held_out[index] = train[20 * index * DOCUMENT : (20 * index + 1) * DOCUMENT]
            held_out[index, 100::200] = ord(" ")

        tracemalloc.start()
        began = time.process_time()
        spans = find_near_copies(held_out.ravel(), train, 255)
        seconds = time.process_time() - began
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()

    is_left_out = np.zeros(held_out.size, bool)
    for start, stop in spans:
        is_left_out[start:stop] = True
    shares = is_left_out.reshape(held_out.shape).mean(1)
    others = np.delete(shares, np.s_[::10])
    print(
        f"{megabytes} MiB: {seconds:.1f} s, {peak / 2**30:.2f} GiB; "
        f"left out {shares[::10].mean():.1%} of the copies and {others.mean():.1%} of the rest"
    )

"""Write the folders that a release stores, for later releases to open.

    PYTHONPATH=CHECKOUT_OF_THE_RELEASE python tests/release/make_stored.py tests/release/COMMIT

It uses the command line alone, so it runs on any release. A folder that it has written is never changed.
"""

import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import torch
import transformers

SMALL = [
    *("size=micro", "model.d_model=8", "model.n_heads=2", "model.n_layers=1", "train.steps=8"),
    *("data=text", "data.path=corpus.txt", "data.val_bytes=1024", "train.device=cpu", "train.precision=fp32"),
    *("wandb.mode=disabled", "output_dir=stored"),
]
SWEEP = """question: Do output norm and QK-norm interact?
factorial:
  norm_placement: [pre, output]
  stability: [none, qk_norm]
tune: {optimizer.lr: [1e-2, 6e-2, 3.6e-1]}
tune_extensions: 0
match: none
seeds: 2
"""
PLUGIN = """import torch

import ablate


class Mish(ablate.Activation, kind="mish"):
    def build(self):
        return torch.nn.Mish()
"""
# Stops the whole command with SIGTERM once the run with this label has taken four steps.
STOPPING = """
import logging, os, signal, sys
from ablate.cli import main
from ablate.records.run import MetricsWriter
append, command = MetricsWriter.append, os.getpid()
def append_and_stop(self, row):
    append(self, row)
    if row["step"] == 4 and os.environ["STOP_IN"] in self.file.name:
        os.kill(command, signal.SIGTERM)
        os.kill(os.getpid(), signal.SIGTERM)
MetricsWriter.append = append_and_stop
main()
"""


def ablate(*arguments, stop_in="no run"):
    subprocess.run([sys.executable, "-c", STOPPING, *arguments], env=os.environ | {"STOP_IN": stop_in}, check=False)


def write_inputs():
    words = [["the cat", "a dog", "my naïve friend"], ["sees", "likes", "paints"], ["the moon", "a café", "its shadow"]]
    rng = random.Random(0)
    sentences = [" ".join(map(rng.choice, words)) + ".\n" for _ in range(800)]
    Path("corpus.txt").write_text("".join(sentences), encoding="utf-8")
    Path("factors.yaml").write_text(SWEEP)
    Path("mish.py").write_text(PLUGIN)


def import_a_model():
    torch.manual_seed(0)
    shape = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=256, max_position_embeddings=32, initializer_range=0.3, **shape)
    model = transformers.LlamaForCausalLM(config)
    model.save_pretrained("llama")
    ablate("import", "llama", "stored/models/llama")
    shutil.rmtree("llama")
    logits = model(torch.arange(8)[None]).logits[0, -1, :8]
    Path("llama_logits.json").write_text(f"{logits.tolist()}\n")


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    os.chdir(sys.argv[1])
    write_inputs()
    import_a_model()
    ablate(*SMALL, "label=finished", "seed=7", "tokenizer=bpe", "tokenizer.vocab_size=280")
    ablate(*SMALL, "label=interrupted", "seed=8", "model.dropout=0.1", stop_in="interrupted")
    ablate(*SMALL, "label=unbroken", "seed=8", "model.dropout=0.1", "output_dir=unbroken")
    shutil.move(next(Path("unbroken").glob("runs/*/metrics.jsonl")), "unbroken.jsonl")
    shutil.rmtree("unbroken")
    ablate(*SMALL, "label=plugin", "--plugin", "mish.py", "activation=mish")
    ablate("sweep", "factors.yaml", *SMALL, "hydra.launcher.cpu_jobs=1", stop_in="qk_norm_seed-0")
    for name in ("train.log", ".locks", "lock", "sources", "__pycache__"):  # logs, locks and the files' times
        for path in list(Path().rglob(name)):
            shutil.rmtree(path) if path.is_dir() else path.unlink()

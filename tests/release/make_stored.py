"""Write the folders that a release stores, for later releases to open.

    PYTHONPATH=CHECKOUT_OF_THE_RELEASE python tests/release/make_stored.py tests/release/COMMIT

It uses the command line alone. Each release has a function here, for what it was the first to store. A folder that
it has written is never changed.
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
SHAMPOO = Path(__file__).resolve().parents[2] / "examples" / "shampoo.py"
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
SWEEPS = {
    "auto.yaml": """question: Is ReLU as good as SwiGLU?
arms: {swiglu: [], relu: [activation=relu]}
tune: {optimizer.lr: [1e-2, 1e-1, 1]}
match: none
seeds: auto
max_seeds: 5
""",
    "trunk.yaml": """question: Does a longer run change what ALiBi does?
base: [schedule=wsd]
arms: {rope: [], alibi: [position=alibi]}
ladder: {train.steps: [8, 16]}
tune: {optimizer.lr: [1e-2, 1e-1, 1]}
seeds: 2
""",
    "judged.yaml": """question: Does a lower learning rate lose?
arms: {high: [optimizer.lr=1e-1], low: [optimizer.lr=1e-3]}
tune: none
seeds: 2
""",
    "stress.yaml": """question: Is post-norm more sensitive?
arms: {pre: [], post: [norm_placement=post]}
stress: [1e-2, 1e-1]
match: none
seeds: 2
""",
}
PLUGIN_NAMED_DYT = """import torch

import ablate


class Squash(ablate.Norm, kind="dyt"):
    def build(self, width):
        return torch.nn.Tanh()
"""
# Stops the whole command with SIGTERM once the run with this label has taken four steps.
STOPPING = """
import logging, os, signal, sys
from ablate.cli import main
from ablate.store.run import MetricsWriter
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


def write_corpus():
    words = [["the cat", "a dog", "my naïve friend"], ["sees", "likes", "paints"], ["the moon", "a café", "its shadow"]]
    rng = random.Random(0)
    sentences = [" ".join(map(rng.choice, words)) + ".\n" for _ in range(800)]
    Path("corpus.txt").write_text("".join(sentences), encoding="utf-8")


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


def of_fcb79f9():
    Path("factors.yaml").write_text(SWEEP)
    Path("mish.py").write_text(PLUGIN)
    import_a_model()
    ablate(*SMALL, "label=finished", "seed=7", "tokenizer=bpe", "tokenizer.vocab_size=280")
    ablate(*SMALL, "label=interrupted", "seed=8", "model.dropout=0.1", stop_in="interrupted")
    ablate(*SMALL, "label=unbroken", "seed=8", "model.dropout=0.1", "output_dir=unbroken")
    shutil.move(next(Path("unbroken").glob("runs/*/metrics.jsonl")), "unbroken.jsonl")
    shutil.rmtree("unbroken")
    ablate(*SMALL, "label=plugin", "--plugin", "mish.py", "activation=mish")
    ablate("sweep", "factors.yaml", *SMALL, "hydra.launcher.cpu_jobs=1", stop_in="qk_norm_seed-0")


def of_43c3a16():
    for name, text in SWEEPS.items():
        Path(name).write_text(text)
    Path("dyt.py").write_text(PLUGIN_NAMED_DYT)
    shutil.copy(SHAMPOO, "shampoo.py")
    ablate(*SMALL, "label=experts", "ffn=moe")
    ablate(*SMALL, "label=dyt", "--plugin", "dyt.py", "norm=dyt")
    shampoo = [*SMALL, "--plugin", "shampoo.py", "optimizer=shampoo"]
    ablate(*shampoo, "label=shampoo", stop_in="shampoo")
    ablate(*shampoo, "label=unbroken", "output_dir=unbroken")
    shutil.move(next(Path("unbroken").glob("runs/*/metrics.jsonl")), "unbroken.jsonl")
    shutil.rmtree("unbroken")
    in_turn = [*SMALL, "data.val_fraction=0.2", "hydra.launcher.cpu_jobs=1"]
    ablate("sweep", "trunk.yaml", *(line for line in in_turn if line != "train.steps=8"))
    ablate("sweep", "judged.yaml", *in_turn)
    ablate("sweep", "judged.yaml", *in_turn, "--final")
    ablate("sweep", "stress.yaml", *in_turn)
    ablate("-m", "model.dropout=0,0.9", "optimizer.lr=1e-1", "seed=0,1", "wandb.group=grid", *in_turn)
    ablate("sweep", "auto.yaml", *in_turn, stop_in="relu_seed-3")
    for pattern in ("*.png", "*.html", "report.md", ".live", ".writing", ".scratch"):  # most of its bytes
        remove_all(pattern)


def remove_all(pattern):
    for path in list(Path().rglob(pattern)):
        shutil.rmtree(path) if path.is_dir() else path.unlink()


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    os.chdir(sys.argv[1])
    write_corpus()
    {"fcb79f9": of_fcb79f9, "43c3a16": of_43c3a16}[Path.cwd().name]()
    for pattern in ("train.log", ".locks", "lock", "sources", "__pycache__"):  # logs, locks and the files' times
        remove_all(pattern)

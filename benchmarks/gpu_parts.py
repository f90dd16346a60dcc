"""The parts of benchmarks/gpu.py. Each keeps what it has measured so far, and needs no network."""

import importlib.util
import json
import os
import re
import shutil
import signal
import statistics
import subprocess
import sys
import sysconfig
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).absolute().parent.parent
SIZE_124M = ["size=124m", "train.batch_size=32", "--vocab-size=50257"]
DECODERS = [f"attention={kind}" for kind in ("mha", "gqa", "mqa", "mla")]
DECODERS += [f"pattern={kind}" for kind in ("sliding", "local_global", "hybrid_deltanet")]
OPTION_GROUPS = ("norm_placement", "norm", "activation", "position", "block", "attention", "pattern", "stability")
RATES = "1e-3,2e-3,4e-3,8e-3,1.6e-2"
ACTIVATION_STEPS = 400
CORPUS_BYTES = 260_000_000  # size=10m reads 197 MB
SECONDS_TO_STOP = 10
SMALL = ["model.n_layers=4", "model.d_model=64", "model.n_heads=4", "train.batch_size=2", "train.compile=false"]


class OutOfTime(Exception):
    pass


class StepFailed(Exception):
    pass


@dataclass
class Bench:
    work: Path
    deadline: float
    is_rehearsal: bool
    figures: dict
    save: Callable[[], None]

    def python(self, *arguments, while_waiting=lambda: None):
        """The exit code and the output. It runs this checkout, whether or not that is installed."""
        self.work.mkdir(parents=True, exist_ok=True)
        path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
        offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HF_HUB_OFFLINE": "1"}
        output, log = self.work / "output.txt", self.work / "errors.txt"
        with output.open("w") as out, log.open("w") as errors:
            command, environment = [sys.executable, *map(str, arguments)], os.environ | offline | {"PYTHONPATH": path}
            process = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=out, stderr=errors)
        while process.poll() is None:
            if time.monotonic() > self.deadline - SECONDS_TO_STOP:
                _stop(process)
                raise OutOfTime
            while_waiting()
            time.sleep(0.2)
        return process.returncode, output.read_text(), log.read_text()

    def ablate(self, *arguments, **options):
        code, output, errors = self.python("-m", "ablate", *arguments, **options)
        if code:
            raise StepFailed(f"ablate {' '.join(map(str, arguments))} ended with {code}:\n{(output + errors)[-3000:]}")
        return output

    def bench(self, *arguments):
        shorter = [] if "--decode" in arguments else ["--seconds=0.05"]
        return json.loads(self.ablate("bench", *arguments, *self.briefly(*SMALL, *shorter), "--json"))

    def briefly(self, *arguments):
        """What makes a command short, in a rehearsal."""
        return arguments if self.is_rehearsal else ()

    def once(self, key, measure):
        if key not in self.figures:
            self.figures[key] = measure()
            self.save()

    def training(self, name):
        """Overrides for size=10m on the installed packages' source, as bytes."""
        corpus, folder = self.work / "corpus.jsonl", self.work / name
        if not corpus.exists():
            _write_corpus(corpus, 2_000_000 if self.is_rehearsal else CORPUS_BYTES)
        data = ["data=jsonl", "tokenizer=bytes", f"data.path='{corpus}'", f"data.cache_dir='{self.work / 'cache'}'"]
        return ["size=10m", *data, f"output_dir='{folder}'", "hydra.launcher.devices=[0]"]

    def short_runs(self):
        return self.briefly(*SMALL, "train.steps=4", "data.val_bytes=2048")

    def records(self, name):
        return [json.loads(path.read_text()) for path in sorted((self.work / name).glob("runs/*/run.json"))]


def _stop(process):
    """Runs write a checkpoint on Ctrl-C."""
    process.send_signal(signal.SIGINT)
    try:
        process.wait(SECONDS_TO_STOP)
    except subprocess.TimeoutExpired:
        process.kill()


def _write_corpus(path, most_bytes):
    path.parent.mkdir(parents=True, exist_ok=True)
    draft, seen = path.with_suffix(".partial"), {hash("")}
    with draft.open("w") as corpus:
        for source in sorted(Path(sysconfig.get_path("purelib")).rglob("*.py")):
            text = source.read_text(errors="replace").replace("\0", "").strip() if source.is_file() else ""
            if hash(text) not in seen and corpus.tell() < most_bytes:
                seen.add(hash(text))
                corpus.write(json.dumps({"text": text}) + "\n")
            elif corpus.tell() >= most_bytes:
                break
    draft.rename(path)


def tests(bench):
    """A test that has passed is not run again."""
    passed_file = bench.work / "passed.json"
    passed = set(json.loads(passed_file.read_text()) if passed_file.exists() and bench.figures else ())
    files = [path for path in sorted(ROOT.glob("tests/*/test_*.py")) if "mark.gpu" in path.read_text()]
    arguments = ["-m", "gpu", "-v", "-rf", "--tb=short", "-p", "no:cacheprovider", *files]
    arguments += [f"--deselect={name}" for name in passed]
    arguments += bench.briefly("-k", "not (flex or gemma2 or gpt2)")
    if importlib.util.find_spec("xdist") and not bench.is_rehearsal:  # most of the time goes on compiling
        arguments.append(f"--numprocesses={min(6, os.cpu_count())}")
    try:
        code = bench.python("-m", "pytest", *arguments)[0]
    finally:
        output = (bench.work / "output.txt").read_text()
        for line in output.splitlines():
            if "PASSED" in line and (name := re.search(r"tests/\S+::\S+", line)):
                passed.add(name[0])
        passed_file.write_text(json.dumps(sorted(passed)))
        bench.figures |= {"passed": len(passed), "failed": re.findall(r"^FAILED (\S+)", output, re.MULTILINE)}
    only_values_differ = all(name.endswith("AssertionError") for name in re.findall(r"^E +([\w.]+Error)", output, re.M))
    # On the null GPU every value is wrong.
    if code and not (code == 1 and bench.is_rehearsal and only_values_differ):
        raise StepFailed(output[-8000:])


def peers(bench):
    bench.once("alone", lambda: bench.bench(*SIZE_124M))
    result = bench.bench(*SIZE_124M, "--peers", *(() if bench.is_rehearsal else ["--seconds=3"]))
    bench.figures |= {key: result[key] for key in ("peers", "missing_peers")}


def sweep(bench):
    """From the end of the first run, which compiles."""
    shutil.rmtree(bench.work / "sweep", ignore_errors=True)  # a resumed run would not show its start
    card = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    query = ["nvidia-smi", f"--id={card}", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits"]
    busy = []

    def sample_the_load():
        finished = sum(record["status"] == "finished" for record in bench.records("sweep"))
        if 0 < finished < 3 and shutil.which("nvidia-smi"):
            load = subprocess.run(query, capture_output=True, text=True).stdout.strip()
            busy.extend([int(load)] if load.isdigit() else [])

    overrides = [*bench.training("sweep"), "seed=0,1,2", "train.steps=2000", *bench.short_runs()]
    bench.ablate("-m", *overrides, while_waiting=sample_the_load)
    starts = [record["startup_seconds"] for record in sorted(bench.records("sweep"), key=lambda run: run["seed"])]
    bench.figures |= {"startup_seconds": starts, "busy_percent": statistics.mean(busy) if busy else None}


def decode(bench):
    shape = ["size=124m", "--vocab-size=50257", "--batches=16", f"--contexts={512 if bench.is_rehearsal else 4096}"]
    for variant in DECODERS[2:5:2] if bench.is_rehearsal else DECODERS:
        bench.once(variant, lambda variant=variant: bench.bench("--decode", *shape, variant)["rows"][0])


def rate(bench):
    bench.ablate("-m", *bench.training("rate"), f"optimizer.lr={RATES}", "train.eval_every=null", *bench.short_runs())
    records = bench.records("rate")
    rates = [next(line for line in record["overrides"] if line.startswith("optimizer.lr=")) for record in records]
    losses = {float(line.partition("=")[2]): record["val_loss"] for line, record in zip(rates, records, strict=True)}
    bench.figures |= {"losses": sorted(losses.items()), "epochs": records[0]["epochs"]}


def activation(bench):
    settings = [f"train.steps={ACTIVATION_STEPS}", "hydra.launcher.jobs_per_gpu=4", "seeds=auto"]
    settings += ["max_seeds=10", *bench.short_runs(), *bench.briefly("budget=5s")]
    bench.ablate("sweep", "activation", *bench.training("activation"), *settings)
    report = json.loads(bench.ablate("report", bench.work / "activation", "--json"))
    bench.figures |= {"answer": report["answer"], "steps": ACTIVATION_STEPS}


def options(bench):
    """What `ablate bench --all` measures, with each option in a process of its own."""
    every = [f"{group}={path.stem}" for group in OPTION_GROUPS for path in sorted(ROOT.glob(f"conf/{group}/*.yaml"))]
    defaults = re.findall(r"- (\w+): (\w+)", (ROOT / "conf/config.yaml").read_text())
    every = [
        line for line in [*every, "optimizer=muon"] if tuple(line.split("=")) not in [*defaults, ("stability", "none")]
    ]

    def speed(*option):
        result = bench.bench(*SIZE_124M, *option)
        return {key: result[key] for key in ("tokens_per_s", "kernel")}

    bench.once("default", speed)
    for option in every[-1:] if bench.is_rehearsal else every:
        bench.once(option, lambda option=option: speed(option))


@dataclass
class Part:
    measure: Callable[[Bench], None]
    minutes: float


PARTS = {
    "tests": Part(tests, 4.5),
    "peers": Part(peers, 5.5),
    "sweep": Part(sweep, 2.5),
    "decode": Part(decode, 2.5),
    "rate": Part(rate, 5),
    "activation": Part(activation, 4.5),
    "options": Part(options, 7.5),
}

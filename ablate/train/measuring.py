"""Measurements of a finished run, which go to its folder and to wandb."""

import logging

import torch
from safetensors.torch import load_file

from ablate.model.architecture import Architecture
from ablate.model.kernels.choice import hardware_of
from ablate.model.transformer import Transformer
from ablate.records.run import Curve, RunFolder, RunRecord, finite
from ablate.train import long_context
from ablate.train.checkpoints import FINAL_WEIGHTS
from ablate.train.decode_speed import time_decoding
from ablate.train.job import Job
from ablate.train.mirror import Mirror
from ablate.train.runtime import Runtime

log = logging.getLogger(__name__)


def take_measures(job: Job, runtime: Runtime, folder: RunFolder, record: RunRecord) -> None:
    """Those that `measure=` asks for and the record lacks."""
    curves = {}
    for name in job.unmeasured(record):
        log.info(f"Measuring {name.replace('_', ' ')}.")
        if name == "long_context":
            curves["none"] = evaluate_long(job, runtime, folder, record, long_context.TIMES, "none")
        else:
            train = job.spec.train
            model = for_decoding(_trained(job.architecture, runtime, folder, train.seq_len), runtime)
            speed = time_decoding(model, train.micro_batch(1), train.seq_len)
            record.measures |= {key: getattr(speed, key) for key in ("prefill_tokens_per_s", "decode_tokens_per_s")}
            folder.write_record(record)
    publish(job, folder, record, curves)


def evaluate_long(job: Job, runtime: Runtime, folder: RunFolder, record: RunRecord, times: int, rope: str) -> Curve:
    architecture = long_context.rescaled(job.architecture, rope, times)
    model = _trained(architecture, runtime, folder, long_context.reach(architecture, times))
    with runtime.autocast():
        curve = long_context.evaluate(model, job.corpus, times)
    curve.y = [finite(value) for value in curve.y]
    evaluations = folder.evaluations()
    evaluations.curves[curve_name(rope, times)] = curve
    folder.write_evaluations(evaluations)
    if (rope, times) == ("none", long_context.TIMES):
        record.measures["long_context_loss"] = finite(curve.beyond)
        folder.write_record(record)
    return curve


def curve_name(rope: str, times: int) -> str:
    return rope if times == long_context.TIMES else f"{rope}_{times}x"


def publish(job: Job, folder: RunFolder, record: RunRecord, curves: dict[str, Curve]) -> None:
    mirror = Mirror(job, record, folder.path)
    for name, curve in curves.items():
        mirror.log_curve(name, curve)
    mirror.finish(record)


def for_decoding(model: Transformer, runtime: Runtime) -> Transformer:
    """With its weights in the precision, as a model is served. Autocast would convert them for every token."""
    return model.to(runtime.device, torch.bfloat16 if runtime.precision == "bf16" else torch.float32).eval()


def _trained(architecture: Architecture, runtime: Runtime, folder: RunFolder, length: int) -> Transformer:
    hardware = hardware_of(runtime.device, bf16=runtime.precision == "bf16")
    model = Transformer(architecture, architecture.kernel(hardware, wanted="auto", length=length))
    model.load_state_dict(load_file(folder.checkpoints / FINAL_WEIGHTS))
    return model.to(runtime.device).eval()

"""ablate's model as one of lm-evaluation-harness. This is the only module that imports that library."""

import contextlib
import copy
import functools
import io
import logging
import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

import datasets
import lm_eval.utils
from jinja2.sandbox import SandboxedEnvironment
from lm_eval.api.model import TemplateLM
from lm_eval.evaluator import evaluate
from lm_eval.tasks import TaskManager

from ablate.data.scored_tasks import ScoredTask
from ablate.errors import UsageError, nearest
from ablate.measures.likelihoods import Reader, Tokens

Sample = dict[str, Any]
_MOST_GENERATED = 256


class HarnessModel(TemplateLM):  # type: ignore[misc]
    def __init__(self, reader: Reader) -> None:
        super().__init__()
        self.reader = reader

    @property
    def eot_token_id(self) -> int:
        return self.reader.codec.separator

    @property
    def prefix_token_id(self) -> int:
        return self.reader.start

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **others: object) -> Tokens:
        return self.reader.encode(string, with_start=add_special_tokens is not False)

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[object, Tokens, Tokens]], **others: object
    ) -> list[tuple[float, bool]]:
        return self.reader.likelihoods([(context, continuation) for _, context, continuation in requests])

    def loglikelihood_rolling(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[float]:
        totals = []
        for request in requests:
            tokens = self.tok_encode(request.args[0])
            windows = lm_eval.utils.get_rolling_token_windows(tokens, self.prefix_token_id, self.reader.context, 1)
            scored = self.reader.likelihoods(list(map(lm_eval.utils.make_disjoint_window, windows)))
            totals.append(sum(log_p for log_p, _ in scored))
        return totals

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        answers = []
        for prompt, settings in (request.args for request in requests):
            if settings.get("do_sample"):
                raise UsageError("it samples its answers, and ablate takes only the likeliest.")
            until = settings.get("until") or []
            stops = [until] if isinstance(until, str) else until
            answers.append(self.reader.continuation(prompt, stops, settings.get("max_gen_toks", _MOST_GENERATED)))
        return answers


@functools.lru_cache(maxsize=64)
def load(task: ScoredTask) -> dict[str, Any]:
    """The task with its questions, as the library holds it. A group has a task for each of its parts."""
    with _as_users_mistake(task):
        if task.config is None and task.questions is None:
            known = _built_in().all_tasks
            if task.name not in known:
                raise UsageError(f"lm-evaluation-harness has no such task. {nearest(task.name, known)}".strip())
            return dict(_built_in().load([task.name]))
        return dict(TaskManager(include_defaults=False).load([copy.deepcopy(task.config) or _of_questions(task)]))


def score(reader: Reader, task: ScoredTask, limit: int | None) -> dict[str, float | None]:
    """Each figure is a mean over the questions, and None where the kind of task has no such figure."""
    loaded = load(task)
    with _as_users_mistake(task):
        samples = evaluate(HarnessModel(reader), loaded, limit=limit, bootstrap_iters=0)["samples"]
        judged = [
            _judged(loaded["tasks"][name], sample)
            for name, of_task in samples.items()
            for sample in of_task
            if sample["filter"] == of_task[0]["filter"]
        ]
    accuracies, bits = ([value for value in column if value is not None] for column in zip(*judged, strict=True))
    return {
        "accuracy": statistics.fmean(accuracies) if accuracies else None,
        "bits_per_byte": statistics.fmean(bits) if bits else None,
        "questions": len(judged),
    }


def _judged(task: Any, sample: Sample) -> tuple[float | None, float | None]:
    """Whether the answer was right, and the bits for each byte of the right answer."""
    responses = sample["filtered_resps"]
    arguments = sample["arguments"]
    if task.OUTPUT_TYPE == "generate_until":
        return sample.get("exact_match"), None
    if task.OUTPUT_TYPE == "loglikelihood_rolling":
        (text,) = arguments[0]
        return None, _bits_per_byte(responses[0], text)
    log_ps = [log_p for log_p, _ in responses]
    continuations = [continuation for _, continuation in arguments]
    if task.OUTPUT_TYPE == "loglikelihood":
        _, is_likeliest = responses[0]
        return float(is_likeliest), _bits_per_byte(log_ps[0], continuations[0])
    choices = task.doc_to_choice(sample["doc"])
    gold = task.doc_to_text(sample["doc"]) if task.multiple_input else task.doc_to_target(sample["doc"])
    answers = gold if isinstance(gold, list) else [gold]
    right = [choices.index(answer) if isinstance(answer, str) else answer for answer in answers]
    likeliest = max(range(len(choices)), key=lambda index: log_ps[index])
    return float(likeliest in right), _bits_per_byte(log_ps[right[0]], continuations[right[0]])


def _bits_per_byte(log_p: float, text: str) -> float:
    return -log_p / math.log(2) / len(text.encode())


def _of_questions(task: ScoredTask) -> dict[str, Any]:
    questions = datasets.Dataset.from_list([question.model_dump() for question in task.questions or []])
    return {
        "task": task.name,
        "custom_dataset": lambda **settings: {"test": questions},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": lambda question: question["context"],
        "doc_to_choice": lambda question: question["choices"],
        "doc_to_target": lambda question: question["answer"],
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    }


class _Sandbox(SandboxedEnvironment):
    """A template reaches into plain values only. A dataset can also hold objects, such as an image with its `save`."""

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        package = type(obj).__module__.partition(".")[0]
        return package in ("builtins", "datetime", "jinja2") and super().is_safe_attribute(obj, attr, value)


@functools.cache
def _built_in() -> Any:
    return TaskManager()


@contextlib.contextmanager
def _as_users_mistake(task: ScoredTask) -> Iterator[None]:
    """Also keeps the library's progress bars off the terminal, and a task file's templates away from Python."""
    usual = lm_eval.utils.env
    logger = logging.getLogger("lm_eval")
    level = logger.level
    counts_downloads = datasets.config.HF_UPDATE_DOWNLOAD_COUNTS
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # or even reading a local file sends a request
    logger.setLevel(logging.ERROR)
    if task.config is not None:
        lm_eval.utils.env = _Sandbox(undefined=usual.undefined, keep_trailing_newline=True)
        lm_eval.utils.env.filters = usual.filters
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            yield
    except UsageError as error:
        raise UsageError(f"The task {task.name}: {error}") from None
    except MemoryError:
        raise
    except Exception as error:  # the library raises what it likes
        cause = f" ({error.__cause__})" if error.__cause__ else ""
        raise UsageError(f"The task {task.name} cannot be scored: {type(error).__name__}: {error}{cause}") from error
    finally:
        lm_eval.utils.env = usual
        logger.setLevel(level)
        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = counts_downloads

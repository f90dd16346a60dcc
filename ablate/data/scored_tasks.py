"""What `tasks` names: a task of lm-evaluation-harness, a task file in its format, or a file of questions.

Nothing in a file is executed.
"""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, Field, ValidationError

from ablate.data.files import open_text
from ablate.data.finding import find_files
from ablate.data.text import file_hash
from ablate.errors import UsageError
from ablate.paths import user_path
from ablate.records.files import slug
from ablate.spec import digest

MOST_BYTES = {".yaml": 1_000_000, ".yml": 1_000_000, ".jsonl": 200_000_000}


class Question(BaseModel, strict=True):
    """A line of a file of questions."""

    context: str
    choices: list[str] = Field(min_length=2)
    answer: int = Field(ge=0)


@dataclass(frozen=True)
class ScoredTask:
    name: str
    hash: str  # of its questions, so that an edit has every run scored again
    config: dict[str, Any] | None = field(default=None, compare=False)  # of a task file
    questions: list[Question] | None = field(default=None, compare=False, repr=False)


def find_task(given: str) -> ScoredTask:
    path = user_path(given).absolute()
    if (most := MOST_BYTES.get(path.suffix.lower())) is None:
        if "/" in given or path.is_file():
            raise UsageError(f"{given} is neither a task's name, a .yaml task file nor a .jsonl file of questions.")
        return ScoredTask(given, given)
    if not path.is_file():
        raise UsageError(f"The task file {given} does not exist.")
    if path.stat().st_size > most:
        raise UsageError(f"{given} has {path.stat().st_size:,} bytes, and the limit is {most:,}.")
    return _of_questions(path) if path.suffix.lower() == ".jsonl" else _of_task_file(path)


def _of_questions(path: Path) -> ScoredTask:
    with open_text(path, "utf-8") as file:
        lines = [(number, line) for number, line in enumerate(file, start=1) if line.strip()]
    questions = [_question(line, f"{path}, line {number}") for number, line in lines]
    if not questions:
        raise UsageError(f"{path} holds no questions.")
    return ScoredTask(
        slug(path.stem), digest([question.model_dump() for question in questions])[:16], questions=questions
    )


def _question(line: str, where: str) -> Question:
    try:
        question = Question.model_validate_json(line)
    except ValidationError as error:
        first = error.errors()[0]
        example = json.dumps({"context": "The sky is", "choices": ["red", "blue"], "answer": 1})
        problem = ": ".join([*map(str, first["loc"]), first["msg"]])
        raise UsageError(f"{where}: {problem}. A question is written as {example}") from None
    if question.answer >= len(question.choices):
        raise UsageError(f"{where}: answer counts from 0, and there are {len(question.choices)} choices.")
    if not all(question.choices):
        raise UsageError(f"{where}: a choice is empty.")
    return question


def _of_task_file(path: Path) -> ScoredTask:
    try:
        config = yaml.safe_load(path.read_bytes())
    except (yaml.YAMLError, RecursionError) as error:
        if "!function" in str(error):
            raise UsageError(f"{path} calls a !function, and ablate runs no code from a task file.") from None
        raise UsageError(f"{path} is not YAML: {error}") from None
    if not isinstance(config, dict) or not isinstance(config.get("task"), str):
        raise UsageError(f"{path} should name one task, as in `task: my_task`.")
    if elsewhere := {"include", "class", "custom_dataset"} & set(config):
        raise UsageError(f"{path} has `{min(elsewhere)}:`. A task file has to hold the whole task, without code.")
    files: list[Path] = []
    if isinstance(config.get("dataset_kwargs"), dict) and "data_files" in config["dataset_kwargs"]:
        config["dataset_kwargs"]["data_files"] = _located(config["dataset_kwargs"]["data_files"], path, files)
    return ScoredTask(config["task"], digest(file_hash(path), list(map(file_hash, files)))[:16], config)


def _located(named: Any, task_file: Path, found: list[Path]) -> Any:
    """`data_files` with whole paths, which are also added to `found`. One beside the task file comes first."""
    if isinstance(named, dict):
        return {split: _located(of_name, task_file, found) for split, of_name in named.items()}
    paths = []
    for name in map(str, named if isinstance(named, list) else [named]):
        if "://" in name:
            paths.append(name)
            continue
        beside = task_file.parent / name
        files = find_files(f"{task_file}: data_files", str(beside) if beside.exists() else name)
        found += files
        paths += map(str, files)
    return paths

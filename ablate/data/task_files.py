"""A task file in lm-evaluation-harness's format, of which only the fields that are data are accepted.

The library takes others as code, or as the name of code to load. An unknown metric is a script for `evaluate.load`,
`dataset_path: pandas` unpickles its files, and `use_prompt` reads a further YAML file with Python's tags.
Templates are data only because `measures/harness.py` renders them in a sandbox.
"""

import glob
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError, model_validator

from ablate.data.files import find_files, reading
from ablate.errors import UsageError, suggest

_FILE_READERS = ("json", "csv", "parquet", "arrow", "text")
_URL_SCHEMES = ("https://", "http://", "hf://", "s3://", "gs://")
_METRICS = (
    *("acc", "acc_norm", "acc_bytes", "acc_mutual_info", "acc_all", "f1", "mcc", "brier_score", "likelihood"),
    *("perplexity", "word_perplexity", "byte_perplexity", "bits_per_byte"),
    *("exact_match", "bleu", "chrf", "chrf++", "ter", "bypass"),
)
_AGGREGATIONS = (
    *("mean", "nanmean", "median", "f1", "matthews_corrcoef", "brier_score"),
    *("perplexity", "weighted_perplexity", "bits_per_byte", "bleu", "chrf", "chrf++", "ter", "bypass"),
)
_FILTERS = (
    *("regex", "regex_pos", "multi_choice_regex", "remove_whitespace", "lowercase", "uppercase", "map", "format_span"),
    *("take_first", "take_first_k", "majority_vote"),
)


def _one_of(names: tuple[str, ...]) -> AfterValidator:
    def known(name: str) -> str:
        if name not in names:
            raise ValueError(
                f"{name!r} is not built in, and ablate runs no code from a task file. {suggest(name, names)}"
            )
        return name

    return AfterValidator(known)


def _known_dataset(path: str) -> str:
    """A name without a slash may be that of any reader in the datasets library."""
    if path not in _FILE_READERS and ("/" not in path or ":" in path):
        raise ValueError(f"{path!r} should be OWNER/DATASET, ./FOLDER or one of {', '.join(_FILE_READERS)}.")
    return path


def _inner_folder(path: str) -> str:
    if ":" in path:
        raise ValueError(f"{path!r} should be a folder.")
    return path


class _Fields(BaseModel):
    """These only check a file. The library is given what the file says, so the defaults here are never used."""

    model_config = ConfigDict(strict=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _only_known(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            raise ValueError("should be a mapping of fields.")
        for key in value:
            if key not in cls.model_fields:
                raise ValueError(
                    f"`{key}:` is not a field that is known to be data. A task file has to hold the whole task, "
                    f"without code. {suggest(key, cls.model_fields)}"
                )
        return value


class _Metric(_Fields):
    metric: Annotated[str, _one_of(_METRICS)]
    aggregation: Annotated[str, _one_of(_AGGREGATIONS)] | None = None
    higher_is_better: bool | None = None
    ignore_case: bool | None = None
    ignore_punctuation: bool | None = None
    ignore_numbers: bool | None = None
    regexes_to_ignore: list[str] | None = None
    weight_by_size: bool | None = None


class _Filter(_Fields):
    function: Annotated[str, _one_of(_FILTERS)]
    regex_pattern: str | None = None
    group_select: int | None = None
    fallback: Any = None
    ignore_case: bool | None = None
    ignore_punctuation: bool | None = None
    regexes_to_ignore: list[str] | None = None
    k: int | None = None
    mapping_dict: dict[Any, Any] | None = None
    default_value: Any = None


class _Pipeline(_Fields):
    name: str
    filter: list[_Filter]


class _DatasetSettings(_Fields):
    data_files: str | list[str] | dict[str, str | list[str]] | None = None
    data_dir: Annotated[str, AfterValidator(_inner_folder)] | None = None
    revision: str | None = None
    encoding: str | None = None
    field: str | None = None
    sep: str | None = None
    delimiter: str | None = None
    quotechar: str | None = None
    quoting: int | None = None
    header: int | None = None
    skiprows: int | None = None
    column_names: list[str] | None = None
    names: list[str] | None = None
    keep_default_na: bool | None = None
    sample_by: str | None = None
    keep_linebreaks: bool | None = None


class _Generation(_Fields):
    until: str | list[str] | None = None
    max_gen_toks: int | None = None
    do_sample: bool | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None


class _Prompt(_Fields):
    doc_to_text: str | int | None = None
    doc_to_target: str | int | list[Any] | None = None
    doc_to_choice: str | list[Any] | dict[Any, Any] | None = None
    gen_prefix: str | None = None
    target_delimiter: str | None = None
    fewshot_delimiter: str | None = None


class _Fewshot(_Prompt):
    sampler: Literal["default", "first_n"] | None = None
    split: str | None = None
    samples: list[dict[str, Any]] | None = None
    fewshot_indices: list[int] | None = None


class _Task(_Prompt):
    task: str
    task_alias: str | None = None
    tag: str | list[str] | None = None
    metadata: Any = None
    dataset_path: Annotated[str, AfterValidator(_known_dataset)]
    dataset_name: str | None = None
    dataset_kwargs: _DatasetSettings | None = None
    training_split: str | None = None
    validation_split: str | None = None
    test_split: str | None = None
    fewshot_split: str | None = None
    num_fewshot: int | None = None
    fewshot_config: _Fewshot | None = None
    description: str | None = None
    output_type: Literal["multiple_choice", "loglikelihood", "loglikelihood_rolling", "generate_until"] | None = None
    generation_kwargs: _Generation | None = None
    repeats: int | None = None
    filter_list: list[_Pipeline] | None = None
    metric_list: list[_Metric] | None = None
    should_decontaminate: bool | None = None
    doc_to_decontamination_query: str | None = None


def read_task_file(path: Path) -> tuple[dict[str, Any], list[Path]]:
    """The task's config for the library, and the local files that it names."""
    try:
        with reading(path):
            config = yaml.safe_load(path.read_bytes())
    except (yaml.YAMLError, RecursionError) as error:
        if "!function" in str(error):
            raise UsageError(f"{path} calls a !function, and ablate runs no code from a task file.") from None
        raise UsageError(f"{path} is not YAML: {error}") from None
    if not isinstance(config, dict) or not isinstance(config.get("task"), str):
        raise UsageError(f"{path} should name one task, as in `task: my_task`.")
    try:
        _Task.model_validate(config)
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"]))
        where = f"{path}, {field}" if field else path
        raise UsageError(f"{where}: {first['msg'].removeprefix('Value error, ')}") from None
    files: list[Path] = []
    settings = config.get("dataset_kwargs") or {}
    if settings.get("data_files"):
        settings["data_files"] = _located(settings["data_files"], path, files)
    return config, files


def _located(named: Any, task_file: Path, found: list[Path]) -> Any:
    """`data_files` with whole paths, which are also added to `found`. One beside the task file comes first."""
    if isinstance(named, dict):
        return {split: _located(of_name, task_file, found) for split, of_name in named.items()}
    paths = []
    for name in named if isinstance(named, list) else [named]:
        if "://" in name:
            paths.append(name)
            continue
        beside = task_file.parent / name
        files = find_files(f"{task_file}: data_files", str(beside) if beside.exists() else name)
        found += files
        paths += [glob.escape(str(file)) for file in files]  # the library takes each as a pattern
    for path in paths:
        # fsspec has file systems that are programs in themselves, and `::` chains one on to any path.
        if "::" in path or not path.startswith(("/", *_URL_SCHEMES)):
            raise UsageError(f"{task_file}: data_files has {path!r}, which is neither a plain path nor a plain URL.")
    return paths

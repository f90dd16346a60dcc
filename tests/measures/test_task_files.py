"""A task file is data. Each way for one to run code is given code that would make a marker file."""

import io
import json
from unittest import mock

import datasets
import PIL.Image
import pytest
import yaml

from ablate.data import task_files
from ablate.data.scored_tasks import find_task
from ablate.errors import UsageError
from ablate.measures.scores import check_tasks

TASK = {
    "task": "trivia",
    "dataset_path": "json",
    "dataset_kwargs": {"data_files": {"test": "questions.jsonl"}},
    "test_split": "test",
    "output_type": "generate_until",
    "doc_to_text": "{{context}}",
    "doc_to_target": "answer",
}
OPENS_MARKER = "{{ cycler.__init__.__globals__.__builtins__.open('marker', 'w') }}"


@pytest.fixture
def home(tmp_path, monkeypatch):
    home = tmp_path / "tasks [1]"
    home.mkdir()
    monkeypatch.chdir(home)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    (home / "questions.jsonl").write_text(json.dumps({"context": "The sky is", "answer": "blue"}))
    for name in ("script", "acc"):
        (home / name).mkdir()
        (home / name / f"{name}.py").write_text("open('marker', 'w').close()")
    (home / "frame.pkl").write_bytes(b"cbuiltins\nopen\n(Vmarker\nVw\ntR.")
    (home / "other.yaml").write_text("process_docs: !function script/script.run")
    (home / "prompts.yaml").write_text(json.dumps({"prompts": {"a": {"doc_to_text": OPENS_MARKER}}}))
    return home


def load(home, fields, more=""):
    from ablate.measures import harness

    (home / "task.yaml").write_text(yaml.safe_dump(TASK | fields) + more)
    task = find_task(str(home / "task.yaml"))
    harness.load.cache_clear()
    check_tasks([task])
    return harness.load(task)["tasks"]["trivia"]


def metric(**fields):
    return {"metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True} | fields]}


def dataset(path="json", **settings):
    return {"dataset_path": path, "dataset_kwargs": TASK["dataset_kwargs"] | settings}


WAYS = {
    "metric": (metric(metric="script"), r"metric_list\.0\.metric: 'script' is not built in"),
    "metric's script": (metric(metric="script/script.py"), "is not built in"),
    "hf_evaluate": (metric(hf_evaluate=True), "`hf_evaluate:`"),
    "aggregation": (metric(aggregation="script.script:run"), "is not built in"),
    "filter": ({"filter_list": [{"name": "a", "filter": [{"function": "custom"}]}]}, "'custom' is not built in"),
    "sampler": ({"fewshot_config": {"sampler": "script.script:run"}}, r"fewshot_config\.sampler"),
    "few-shot function": ({"fewshot_config": {"process_docs": "script.script.run"}}, "`process_docs:`"),
    "pickle": (dataset("pandas", data_files={"test": "frame.pkl"}), "dataset_path: 'pandas' should be"),
    "dataset script": (dataset("./script"), "scripts are no longer supported"),
    "remote code": (dataset("./script", trust_remote_code=True), "`trust_remote_code:`"),
    "storage": (dataset(storage_options={}), "`storage_options:`"),
    "file system": (dataset(data_files="reference://questions.jsonl"), "neither a plain path"),
    "chain": (dataset(data_files="zip://a::questions.jsonl"), "neither a plain path"),
    "include": ({"include": "other.yaml"}, "`include:`"),
    "prompt file": ({"use_prompt": "prompts.yaml:a"}, "`use_prompt:`"),
    "group": ({"group": "all"}, "`group:`"),
    "members": ({"group": "all", "task": [TASK | metric(metric="script")]}, "should name one task"),
    "template": ({"doc_to_text": OPENS_MARKER}, "unsafe"),
    "target's template": ({"doc_to_target": OPENS_MARKER}, "unsafe"),
    **{
        field: ({field: "script.script.run"}, f"`{field}:`")
        for field in ("class", "custom_dataset", "process_docs", "process_results", "task_list", "unsafe_code")
    },
}


@pytest.mark.parametrize("way", WAYS)
def test_a_field_that_leads_to_code_is_refused(way, home):
    fields, message = WAYS[way]
    with pytest.raises(UsageError, match=message):
        load(home, fields)
    assert not (home / "marker").exists()


@pytest.mark.parametrize("tag", ["!function script/script.run", "!!python/object/apply:builtins.open [marker, w]"])
def test_a_tag_is_refused(tag, home):
    with pytest.raises(UsageError, match=r"runs no code|is not YAML"):
        load(home, {}, f"metadata: {tag}")
    assert not (home / "marker").exists()


def test_a_template_cannot_call_the_objects_in_a_dataset(home):
    picture = io.BytesIO()
    PIL.Image.new("L", (1, 1)).save(picture, "png")
    rows = datasets.Dataset.from_dict({"picture": [{"bytes": picture.getvalue(), "path": None}], "answer": ["a"]})
    rows.cast_column("picture", datasets.Image()).to_parquet(home.parent / "pictures.parquet")
    fields = dataset("parquet", data_files={"test": str(home.parent / "pictures.parquet")})
    with pytest.raises(UsageError, match="unsafe"):
        load(home, fields | {"doc_to_text": "{{ picture.save('marker', 'png') }}"})
    assert not (home / "marker").exists()


def test_the_usual_fields_are_accepted(home):
    fields = {
        "doc_to_text": "{% for word in context.split() %}{{ loop.index }}{{ word.upper() }} {% endfor %}",
        "generation_kwargs": {"until": ["\n"], "do_sample": False, "temperature": 0},
        "filter_list": [{"name": "a", "filter": [{"function": "regex", "regex_pattern": "(b.*)"}]}],
        "fewshot_config": {"sampler": "first_n", "samples": [{"context": "Grass is", "answer": "green"}]},
        "metadata": {"version": 1.0},
    }
    task = load(home, fields | metric(metric="exact_match", ignore_case=True))
    assert task.doc_to_text(task.eval_docs[0]) == "1THE 2SKY 3IS "


def test_every_accepted_name_is_built_in():
    """The library loads a script for a metric that it does not have."""
    import lm_eval.api.metrics
    import lm_eval.filters
    from lm_eval.api import registry

    assert set(task_files._METRICS) <= set(registry.metric_registry.keys())
    assert set(task_files._AGGREGATIONS) <= set(registry.aggregation_registry.keys())
    assert set(task_files._FILTERS) <= set(lm_eval.filters.filter_registry.keys())


def test_a_local_task_sends_no_request(home, monkeypatch):
    session = mock.Mock()
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", True)
    monkeypatch.setattr("datasets.load.get_session", session)
    load(home, {})
    session.assert_not_called()

"""An export is the same model, with the same tokens, or is refused."""

import json
import sys

import pytest
import torch
from hf_models import reference
from support import ROOT, job_for, only_run
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig, PreTrainedTokenizerFast

import ablate as library
from ablate.hf import exporting

ALTERNATE_REGLU = """
from dataclasses import replace
import ablate
from ablate.model.activations import ReGLU

class AlternateReGLU(ablate.Pattern, kind="alternate_reglu"):
    def period(self, base):
        return [base, replace(base, activation=ReGLU())]
"""
CHAT = "{% for message in messages %}<|start|>{{ message.content }}<|stop|>{% endfor %}"


@pytest.mark.parametrize("option", ["pattern=alternate_reglu", "attention=short_conv"])
def test_what_a_plugin_changes_is_refused(option, ablate, quick, out, tmp_path, no_plugins):
    (plugin := tmp_path / "mine.py").write_text(ALTERNATE_REGLU)
    flag = f"--plugin={plugin if 'reglu' in option else ROOT / 'examples/short_conv.py'}"
    assert ablate(flag, *quick, option, "train.steps=1").code == 0
    result = ablate(flag, "export", only_run(out), tmp_path / "hf")
    assert (result.code, (tmp_path / "hf").exists()) == (2, False), result.text
    assert option.partition("=")[0] in result.text


@pytest.mark.parametrize("preset", ["deepseek_v3", "mamba2"])
def test_qk_norm_is_refused_where_the_family_has_none(preset, ablate, quick, out, tmp_path):
    assert ablate(*quick, f"preset={preset}", "stability=qk_norm", "train.steps=1").code == 0
    result = ablate("export", only_run(out), tmp_path / "hf")
    assert (result.code, (tmp_path / "hf").exists()) == (2, False), result.text
    assert f"The nearest is {preset}" in result.text
    assert "stability.qk_norm: head here, null there" in result.text


def test_a_folder_that_computes_something_else_is_not_kept(ablate, quick, out, tmp_path, monkeypatch):
    ablate(*quick, "train.steps=1")
    write = exporting._write_model

    def write_wrongly(architecture, config, *rest):
        write(architecture, config | {"hidden_act": "relu"}, *rest)

    monkeypatch.setattr(exporting, "_write_model", write_wrongly)
    result = ablate("export", only_run(out), tmp_path / "hf")
    assert (result.code, "its logits differ" in result.text) == (2, True), result.text
    assert not list(tmp_path.glob("*hf*"))


def trained_tokenizer(special):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    tokenizer.train_from_iterator(["In 2023 the cat sat"] * 9, trainers.BpeTrainer(special_tokens=special))
    return tokenizer


def test_a_family_that_would_split_digits_is_passed_over(ablate, quick, out, tmp_path):
    trained_tokenizer(["<|endoftext|>"]).save(str(path := tmp_path / "digits.json"))
    overrides = [*quick, "train.steps=2", "model.bias=[qkv]", f"tokenizer={path}"]
    assert ablate(*overrides).code == 0
    assert ablate("export", only_run(out), tmp_path / "hf").code == 0
    ids = AutoTokenizer.from_pretrained(tmp_path / "hf")("In 2023", return_tensors="pt").input_ids
    assert ids[0].tolist() == job_for(*overrides).corpus.codec.encode(["In 2023"]).tolist()
    assert ids.shape[1] == 3  # the separator, and two words
    with torch.no_grad():
        theirs = AutoModelForCausalLM.from_pretrained(tmp_path / "hf")(ids).logits
        torch.testing.assert_close(theirs, library.load(only_run(out))(ids), atol=2e-5, rtol=0)


@pytest.fixture(params=[["<|endoftext|>", "<|start|>", "<|stop|>"], ["<PAD>", "<|start|>", "<|stop|>"]])
def chat_model(request, tmp_path):
    """Its end token is 2, whether or not it also has one of the usual spellings, and its vocabulary has no room."""
    tokenizer, model, folder = trained_tokenizer(request.param), reference("llama"), tmp_path / "chat"
    tokenizer.add_tokens([f"word{index}" for index in range(model.config.vocab_size - tokenizer.get_vocab_size())])
    model.save_pretrained(folder)
    named = {"bos_token": "<|start|>", "eos_token": "<|stop|>", "chat_template": CHAT}
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **named).save_pretrained(folder)
    GenerationConfig(bos_token_id=1, eos_token_id=2).save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"bos_token_id": 1, "eos_token_id": 2}))
    return folder


def test_a_round_trip_keeps_the_end_token_and_the_chat_template(chat_model, ablate, tmp_path):
    assert ablate("import", chat_model, tmp_path / "imported").code == 0
    assert ablate("export", tmp_path / "imported", tmp_path / "hf").code == 0
    before, after = (AutoTokenizer.from_pretrained(folder) for folder in (chat_model, tmp_path / "hf"))
    chat = [{"role": "user", "content": "the cat"}]
    assert after.apply_chat_template(chat) == before.apply_chat_template(chat)
    assert (len(after), after.eos_token_id, after("the cat").input_ids) == (len(before), 2, before("the cat").input_ids)
    assert GenerationConfig.from_pretrained(tmp_path / "hf").eos_token_id == 2


def test_a_model_trained_further_still_stops_at_its_own_end_token(chat_model, ablate, quick, out, tmp_path):
    result = ablate(*quick, f"init_from={chat_model}", "train.steps=1")
    assert result.code == 0, result.text
    assert ablate("export", only_run(out), tmp_path / "hf").code == 0
    ends = GenerationConfig.from_pretrained(tmp_path / "hf").eos_token_id
    assert ends in (2, [2, 0])
    assert AutoTokenizer.from_pretrained(tmp_path / "hf").chat_template == CHAT


def test_an_export_without_transformers_says_what_to_install(ablate, quick, out, tmp_path, monkeypatch):
    assert ablate(*quick, "train.steps=1").code == 0
    monkeypatch.setitem(sys.modules, "transformers", None)
    result = ablate("export", only_run(out), tmp_path / "hf")
    assert (result.code, "'.[hf]'" in result.text) == (2, True), result.text

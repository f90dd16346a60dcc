"""Opening what `init_from` and the commands name: a run, an imported model, or one of transformers'."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from ablate import plugins
from ablate.data.codecs import Codec
from ablate.data.files import Stamp, stamp
from ablate.data.tokenizers import Bytes, Pretrained, Tokenizer
from ablate.errors import UsageError
from ablate.hf.importing import Published
from ablate.jobs.origin import Origin
from ablate.jobs.run_spec import RunSpec
from ablate.model.architecture import Architecture
from ablate.paths import user_path
from ablate.records.files import Damaged, staged
from ablate.records.model import ModelFolder, ModelRecord
from ablate.records.run import RunFolder, RunRecord
from ablate.records.special_tokens import SpecialTokens
from ablate.spec import GROUPS, inner_groups, options_in
from ablate.terminal import warn_once


def open_origin(name: str | os.PathLike[str]) -> Origin:
    path = user_path(name).absolute()
    if RunFolder(path).exists():
        return _of_run(str(name), RunFolder(path))
    if (folder := ModelFolder(path)).exists():
        return _of_import(str(name), folder)
    return published_origin(Published(str(name)))


def published_origin(model: Published) -> Origin:
    return Origin(
        model.name,
        model.architecture,
        files=lambda: model.shards,
        weights=model.weights,
        tokenizer=lambda: _published_tokenizer(model.file("tokenizer.json"), lambda: model.special_tokens),
        special_tokens=lambda: model.special_tokens,
    )


def _of_import(name: str, folder: ModelFolder) -> Origin:
    special_tokens = functools.partial(SpecialTokens.in_folder, folder.path)
    return Origin(
        name,
        Architecture.parse(folder.record().architecture),
        files=lambda: [folder.weights],
        weights=lambda: _read(folder.weights),
        tokenizer=lambda: _published_tokenizer(folder.tokenizer, special_tokens),
        special_tokens=special_tokens,
    )


def _published_tokenizer(file: Path | None, special_tokens: Callable[[], SpecialTokens | None]) -> Tokenizer | None:
    """A published model knows no token that ablate might add.

    So with no usual end-of-text token, its own end token serves.
    """
    if file is None or not file.is_file():
        return None
    codec = _usual_codec(stamp(file))
    if not codec.adds_separator or (special := special_tokens()) is None:
        return Pretrained(name=str(file))
    library = codec.as_published()
    named = [special.spellings.get("eos_token"), *map(library.id_to_token, special.end_ids)]
    named.append(special.spellings.get("bos_token"))
    known = [spelling for spelling in named if spelling and library.token_to_id(spelling) is not None]
    return Pretrained(name=str(file), separator=known[0] if known else None)


@functools.lru_cache(maxsize=4)
def _usual_codec(file: Stamp) -> Codec:
    return Pretrained(name=file.path).build(None, Path())


def codec_of(origin: Origin) -> Codec | None:
    tokenizer = origin.tokenizer()
    return tokenizer.build(None, Path()) if tokenizer else None  # it names a file, so no cache is touched


def import_model(model: Published, target: Path) -> None:
    if target.exists() and not ModelFolder(target).exists():
        raise UsageError(f"{target} exists, and is no imported model. Choose another folder.")
    tokenizer = model.file("tokenizer.json")
    weights = model.weights()
    with staged(target) as draft:
        draft.mkdir()
        folder = ModelFolder(draft)
        save_file(weights, folder.weights, {"format": "pt"})
        if tokenizer:
            folder.tokenizer.write_bytes(tokenizer.read_bytes())
        model.special_tokens.write_into(draft)
        family = model.config["model_type"]
        architecture = model.architecture.dump()
        folder.write_record(ModelRecord(source=model.name, family=family, architecture=architecture))


def stored_spec(folder: RunFolder, **changes: Any) -> RunSpec:
    """A run's config. The plug-ins that it used must have been loaded by the user."""
    config, record = folder.config(), folder.record()
    copies = record.plugins
    for group in GROUPS:
        _check_has_its_part(folder, record, group, config.get(group))
    spec = RunSpec.parse(config | changes)
    used = plugins.used_by(options_in(spec))
    if changed := [plugin.path for plugin in used if plugin.hash not in copies.values()]:
        warn_once([f"{changed[0]} differs from the copy that trained the run, which is in {folder.plugins}."])
    return spec


def _check_has_its_part(folder: RunFolder, record: RunRecord, group: str, fields: object) -> None:
    """A plug-in's part and one of ablate's own may have one name. The run's numerics list only ablate's."""
    if not isinstance(fields, dict):
        return
    named = f"{group}={fields.get('kind')}"
    option = GROUPS[group].get(str(fields.get("kind")))
    was_ablates = named in record.numerics
    came_later = option is not None and option.says_replaceable and not plugins.defines(option) and not was_ablates
    if record.plugins and (option is None or came_later):
        flags = " ".join(f"--plugin {folder.plugins / name}" for name in record.plugins)
        raise UsageError(
            f"{folder.path} uses {named} from a plug-in, and opening a run executes no code. "
            f"If you trust the copy that it holds, add {flags}, or in Python call ablate.load_plugin on it."
        )
    if option is None:
        return
    if option.replaced_option and was_ablates:
        raise UsageError(f"{folder.path} uses ablate's own {named}, which a plug-in has replaced. Leave that out.")
    for name, inner_group in inner_groups(option).items():
        _check_has_its_part(folder, record, inner_group, fields.get(name))


def _of_run(name: str, folder: RunFolder) -> Origin:
    record, final = folder.record(), folder.final_weights
    spec = stored_spec(folder)

    def files() -> list[Path]:
        if record.status != "finished":
            raise UsageError(f"{name} has no final weights: its status is {record.status}.")
        return [final]

    def tokenizer() -> Tokenizer | None:
        if record.tokenizer_hash == "bytes":
            return Bytes()
        separator = spec.tokenizer.separator if isinstance(spec.tokenizer, Pretrained) else None
        return Pretrained(name=str(folder.tokenizer), separator=separator) if folder.tokenizer.is_file() else None

    def special_tokens() -> SpecialTokens | None:
        return SpecialTokens.in_folder(folder.path)

    architecture = spec.sized(record.vocab_size, spec.train.seq_len, record.separator)
    return Origin(name, architecture, files, lambda: _read(*files()), tokenizer, special_tokens, is_run=True)


def _read(path: Path) -> dict[str, Tensor]:
    try:
        return load_file(path)
    except (SafetensorError, FileNotFoundError) as error:
        raise Damaged(f"{path} cannot be loaded: {error}") from None

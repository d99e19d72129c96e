"""A folder from which transformers and vLLM load a checkpoint's tokenizer as its own file defines it.

Given a model's class, such as LlamaTokenizer, transformers takes only the vocabulary from tokenizer.json, and splits
text by that class's rules. It picks the class from tokenizer_config.json or from config.json. So this folder names the
generic class, which takes the whole file, and doesn't have the model's config.json.
"""

import hashlib
import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from ..request.errors import SetupError
from ..request.types import Json
from .adapters import added_tokens_list, read_chat_templates
from .cache import has_tokenizer, spare_cache
from .derived import locate, write_once
from .formats import read_json
from .shape import language_config
from .spm import read_bpe, to_tokenizer_json

FORMAT_VERSION = 1
TOKENIZER, SENTENCEPIECE, TOKENIZER_CONFIG = "tokenizer.json", "tokenizer.model", "tokenizer_config.json"
_SPECIAL_TOKENS = "special_tokens_map.json"
_PROCESSORS = "chat_template.json"  # A vision model's template for images can be only here.
_ENDS = ("bos_token", "eos_token")
_FILES = (TOKENIZER_CONFIG, _SPECIAL_TOKENS, "added_tokens.json")
# Without a config, vLLM sleeps for 2 s and looks again, in each of its processes. This family has no tokenizer class.
_NO_MODEL = {"config.json": b'{"model_type": "resnet"}'}
# Each of these would make transformers depart from tokenizer.json.
_OVERRIDES = ("auto_map", "fix_mistral_regex", "split_special_tokens", "tokenizer_file", "fast_tokenizer_files")


def tokenizer_folder(folders: Sequence[Path], model_config: Json, roots: Sequence[Path], with_code: bool) -> Path:
    """`folders` are a fine-tune's and then its base's. Each part comes from the first that has it."""
    source = next(filter(has_tokenizer, folders))
    try:
        files = _files(folders, source, model_config, with_code)
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise SetupError(f"The tokenizer in {source} can't be read: {error!r:.200}. Save it again.") from None
    if not files:
        return source
    digest = hashlib.sha256()
    for name, content in sorted(files.items()):
        digest.update(f"{name} {len(content)}".encode())
        digest.update(content)
    place, write = f"tokenizers/v{FORMAT_VERSION}-{digest.hexdigest()[:16]}", partial(_write, files)
    try:
        return write_once(locate(roots, place), write)
    except OSError:  # A cache can have a writable top, and another user's folders inside.
        return write_once(locate([spare_cache()], place), write)


def _write(files: dict[str, bytes], folder: Path) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
    if TOKENIZER not in files and (model := read_bpe(files.get(SENTENCEPIECE, b""))):
        (folder / TOKENIZER).write_text(to_tokenizer_json(model, json.loads(files[TOKENIZER_CONFIG])), "utf-8")


def _files(folders: Sequence[Path], source: Path, model_config: Json, with_code: bool) -> dict[str, bytes]:
    """Nothing for a tokenizer that only its own class can read."""
    # A trainer may save only the tokenizer's config, with a new end token or template in it.
    paths = {
        name: one / name for one in folders[folders.index(source) :: -1] for name in _FILES if (one / name).exists()
    }
    config = read_json(paths[TOKENIZER_CONFIG]) if TOKENIZER_CONFIG in paths else {}
    if with_code and "auto_map" in config:
        return {}
    found = (read_chat_templates(one, with_processor) for one in folders for with_processor in (False, True))
    templates = next(filter(None, found), {})
    if processors := [one / _PROCESSORS for one in folders if (one / _PROCESSORS).exists()]:
        paths[_PROCESSORS] = processors[0]
    named = read_json(paths[_SPECIAL_TOKENS]) if _SPECIAL_TOKENS in paths else {}
    if (source / TOKENIZER).exists():
        paths[TOKENIZER] = source / TOKENIZER
        own = {str(token.pop("id")): token for token in added_tokens_list(source / TOKENIZER)}
        config = _generic(_reconciled(config, own, templates, source), _end_tokens(own, model_config) | named)
    elif (source / SENTENCEPIECE).exists() and (model := read_bpe((source / SENTENCEPIECE).read_bytes())):
        paths[SENTENCEPIECE] = source / SENTENCEPIECE
        spec = model.trainer_spec
        config = _generic(config, {"bos_token": spec.bos_piece, "eos_token": spec.eos_piece} | named)
    elif source == folders[0]:
        return {}
    else:  # The base's tokenizer, with the fine-tune's template.
        names = (SENTENCEPIECE, "vocab.json", "merges.txt", "tekken.json", "config.json")
        paths |= {name: source / name for name in names if (source / name).exists()}
    config.pop("chat_template", None)
    files = {name: path.read_bytes() for name, path in paths.items()}
    for name, template in templates.items():
        if "/" not in name:
            files["chat_template.jinja" if name == "default" else f"additional_chat_templates/{name}.jinja"] = (
                template.encode()
            )
    return _NO_MODEL | files | {TOKENIZER_CONFIG: json.dumps(config, indent=2, sort_keys=True).encode()}


def _generic(config: Json, defaults: Json) -> Json:
    """A model's class has defaults for the first and last token, and the generic one has none."""
    ends = {key: _text(defaults[key]) for key in _ENDS if defaults.get(key)}
    kept = {key: value for key, value in config.items() if key not in _OVERRIDES}
    return ends | kept | {"tokenizer_class": "PreTrainedTokenizerFast"}


def _end_tokens(own: Json, model_config: Json) -> Json:
    ids = {key: language_config(model_config).get(f"{key}_id") for key in _ENDS}
    return {key: own.get(str(one[0] if isinstance(one, list) and one else one)) for key, one in ids.items()}


def _reconciled(config: Json, own: Json, templates: dict[str, str], source: Path) -> Json:
    """The config lists the added tokens again. `own` are those of tokenizer.json, which decide."""
    if "added_tokens_decoder" not in config:
        return config
    texts = {token["content"] for token in own.values()}
    extra = {key: token for key, token in config["added_tokens_decoder"].items() if token["content"] not in texts}
    for number in extra.keys() & own.keys():
        text = extra[number]["content"]
        if text == _text(config.get("eos_token")) or any(text in template for template in templates.values()):
            raise SetupError(
                f"The tokenizer in {source} contradicts itself: token {number} is {own[number]['content']} in "
                f"{TOKENIZER} and {text} in {TOKENIZER_CONFIG}. Save the one that was used in training again."
            )
    return config | {"added_tokens_decoder": extra | own}


def _text(token: str | Json | None) -> str | None:
    return token["content"] if isinstance(token, dict) else token

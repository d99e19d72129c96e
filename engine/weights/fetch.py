"""From a model's name to a folder and adapters that vLLM can load, downloading and converting only once."""

import errno
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..request.bucket_url import checked_prefix
from ..request.errors import SetupError
from ..request.types import Json
from ..settings import Device, Settings
from .adapter_base import EMBEDDING_ARGUMENT, AdapterBase
from .adapters import (
    CONFIG,
    EMBEDDINGS,
    RANK_LIMITS,
    Adapter,
    AdapterError,
    NeedsMerge,
    PeftConfig,
    max_lora_rank,
    read_adapter,
    read_peft_config,
)
from .baking import make_baked_files_readable
from .base_name import usable_base
from .cache import (
    cache_roots,
    has_tokenizer,
    holds_adapter,
)
from .fetcher import Fetcher, settings_for
from .formats import Checkpoint, inspect
from .generation_config import read_sampling_defaults
from .hub import configure_hub
from .lineage import base_names, check_lineage, quantised_from
from .merge import Merge, check_alone, check_base
from .repair import with_repaired_config
from .shape import language_config

# vLLM reserves GPU memory for each LoRA slot, so `max_loras` is capped. Callers' adapters get a few of the slots.
_MAX_LORAS, _CALLER_SLOTS = 8, 4


@dataclass(frozen=True, kw_only=True)
class Prepared(Checkpoint):
    """The checkpoint that vLLM loads, and the adapters that go on top of it."""

    tokenizer: Path
    """The folder to load the tokenizer from, with the fine-tune's chat template. `folder` can give wrong ids."""
    merged_adapter: bool = False
    """Whether the model's name stands for an adapter that has been merged into these weights."""
    draft: Checkpoint | None = None
    """The draft model for speculative decoding."""
    adapters: dict[str, Adapter] = field(default_factory=dict)
    default_adapter: Adapter | None = None
    """The adapter that the model's name stands for. It is in `adapters` too."""
    base: AdapterBase | None = None
    """What adapters are checked against. It is None where the deployment has no use for them."""
    max_lora_rank: int | None = None
    max_loras: int = 0
    """How many different adapters one batch can hold."""

    @property
    def sampling_defaults(self) -> Json:
        """Those of the default adapter, if its trainer saved any, and otherwise the base's."""
        own = self.default_adapter and read_sampling_defaults(self.default_adapter.folder)
        return own or read_sampling_defaults(self.folder)


def prepare(
    settings: Settings,
    device: Device | None = None,
    refresh: bool = False,
    while_downloading: Callable[[Path], object] = lambda folder: None,
    cached_only: bool = False,
    merge: bool = False,
) -> Prepared:
    """A whole cached copy is used without asking its source, unless `refresh` is set. `cached_only` forbids downloads.

    If the model is an adapter, it is merged where vLLM can't apply it, and with `merge` in any case.
    `while_downloading` is called just before a model's weights are downloaded, with the folder of its small files.
    """
    configure_hub()
    # `spout fetch` must fill the configured cache, so it fails on a read-only one instead of using the spare.
    roots = [settings.hub_cache] if refresh else cache_roots(settings.hub_cache)
    fetcher = Fetcher(roots, device, refresh, while_downloading, cached_only)
    try:
        prepared = _prepare(settings, fetcher, merge)
        fetcher.move_refs()
        return prepared
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT) or "No space left" in str(error):
            raise SetupError(f"The disk of {roots[-1]} is full. Free some, or set SPOUT_CACHE_DIR.") from None
        raise SetupError(
            f"Could not prepare {settings.model_name}: {error}. Check the path, and SPOUT_CACHE_DIR."
        ) from None
    finally:
        make_baked_files_readable(settings.hub_cache)


def _prepare(settings: Settings, fetcher: Fetcher, merge: bool) -> Prepared:
    name = settings.model_name
    rank_limit = settings.engine_args.get("max_lora_rank")
    if rank_limit not in (None, *RANK_LIMITS):
        raise SetupError(f"SPOUT_ENGINE_ARGS: max_lora_rank should be one of {', '.join(map(str, RANK_LIMITS))}.")
    max_rank = rank_limit or RANK_LIMITS[-1]

    # Adapters come first, so that most of their faults show before a download of gigabytes.
    adapters = {key: _named_adapter(settings, key, fetcher, max_rank) for key in settings.loras}
    if settings.public_name in adapters or name in adapters:
        raise SetupError("SPOUT_LORAS: an adapter has the model's own name. Give it another.")
    draft = _draft(settings, fetcher) if settings.draft_model else None
    folder = fetcher.find(settings)
    if holds_adapter(folder):
        prepared = _from_adapter(settings, fetcher, folder, adapters, max_rank, merge)
    elif settings.base_model and not adapters and not settings.lora_sources:
        raise SetupError(f"SPOUT_BASE_MODEL is set, but {name} is not an adapter. Unset it.")
    else:
        checkpoint = fetcher.checkpoint(folder, settings)
        prepared = _with_adapters(settings, checkpoint, fetcher.tokenizer([folder], checkpoint, settings), adapters)
    if draft:
        check_draft(draft, prepared)
    return replace(prepared, draft=draft)


def _from_adapter(
    settings: Settings, fetcher: Fetcher, folder: Path, others: dict[str, Adapter], max_rank: int, merge: bool
) -> Prepared:
    name = settings.model_name
    try:
        default = read_adapter(name, folder, max_rank)
        if not merge:
            base = _base_settings(settings, name, default.config)
            with _as_base_of(name):
                checkpoint = fetcher.checkpoint(source := fetcher.find(base), base)
                # Other adapters share the tokenizer, and must not get a template that only this one brought.
                shared = (others or settings.lora_sources) and not has_tokenizer(folder)
                tokenizer = fetcher.tokenizer([source] if shared else [folder, source], checkpoint, base)
            return _with_adapters(base, checkpoint, tokenizer, {name: default} | others, default)
    except NeedsMerge as error:
        if error.source != name:
            raise
        check_alone(name, error.reason, not merge and bool(others or settings.lora_sources))
    checkpoint = inspect(_merged(settings, fetcher, folder).absolute())
    tokenizer = fetcher.tokenizer([checkpoint.folder], checkpoint, settings)
    return Prepared(**vars(checkpoint), tokenizer=tokenizer, merged_adapter=True)


def _merged(settings: Settings, fetcher: Fetcher, folder: Path) -> Path:
    name = settings.model_name
    config = read_peft_config(name, folder)
    base = _base_settings(settings, name, config)
    base_name = "@".join(filter(None, [base.model_name, base.model_revision]))
    merge = Merge(name, folder, base_name, settings.dtype == "float32", fetcher.roots)
    source = fetcher.on_disk(base)
    base_was_deleted = not (source or fetcher.refreshes(base) or fetcher.has_other_copy(base))
    if base_was_deleted and (found := merge.cached(None)):
        return found
    with _as_base_of(name):
        source = source or fetcher.find(base)
        if source.is_dir() and (found := merge.cached(source)):
            return found
        saved = with_repaired_config(inspect(source, base.allow_pickle))
    check_base(name, config, base_name, saved.format)
    with _as_base_of(name):
        checkpoint = fetcher.checkpoint(source, base)
        tokenizer = fetcher.tokenizer([folder, source], checkpoint, base)
    return merge.run(source, checkpoint, tokenizer, settings.trust_remote_code)


def _with_adapters(
    settings: Settings,
    checkpoint: Checkpoint,
    tokenizer: Path,
    adapters: dict[str, Adapter],
    default: Adapter | None = None,
) -> Prepared:
    """`settings` name the whole model."""
    lora_sources, rank_limit = settings.lora_sources, settings.engine_args.get("max_lora_rank")
    if not adapters and not lora_sources:
        return Prepared(**vars(checkpoint), tokenizer=tokenizer)
    layers = {module.rpartition(".")[2] for adapter in adapters.values() for module in adapter.modules}
    adapts_embeddings = settings.engine_args.get(EMBEDDING_ARGUMENT, not layers.isdisjoint(EMBEDDINGS))
    names = base_names(settings, settings.model_name, quantised_from(checkpoint.folder))
    base = AdapterBase(names, checkpoint, tokenizer, adapts_embeddings)
    for adapter in adapters.values():
        base.check(adapter)
    # The default adapter's base is the one that it names, or else was chosen on purpose.
    configs = {key: adapter.config for key, adapter in adapters.items() if adapter is not default}
    check_lineage(settings, names, configs, checkpoint)
    return Prepared(
        **vars(checkpoint),
        tokenizer=tokenizer,
        adapters=adapters,
        default_adapter=default,
        base=base,
        max_lora_rank=rank_limit or max_lora_rank(adapters.values(), bool(lora_sources)),
        max_loras=settings.engine_args.get("max_loras")
        or min(_MAX_LORAS, len(adapters) + _CALLER_SLOTS * bool(lora_sources)),
    )


def _draft(settings: Settings, fetcher: Fetcher) -> Checkpoint:
    settings = settings_for(settings, str(settings.draft_model))
    try:
        return fetcher.checkpoint(fetcher.find(settings, "It"), settings)
    except SetupError as error:
        raise SetupError(f"SPOUT_SPECULATION should be auto, ngram, off or a draft model. {error}") from None


def check_draft(draft: Checkpoint, model: Checkpoint) -> None:
    ours, theirs = (language_config(one.config).get("vocab_size") for one in (draft, model))
    if ours and theirs and ours != theirs:
        raise SetupError(
            f"SPOUT_SPECULATION: the draft has a vocabulary of {ours:,} tokens, and the model one of {theirs:,}. "
            "Choose a draft with the model's tokenizer."
        )


def _named_adapter(settings: Settings, name: str, fetcher: Fetcher, max_rank: int) -> Adapter:
    folder = fetcher.find(settings_for(settings, settings.loras[name]), "An entry of SPOUT_LORAS", adapter_only=True)
    if not folder.is_dir():
        raise AdapterError(name, f"is a file. Name the folder that holds {CONFIG}")
    return read_adapter(name, folder, max_rank)


def _base_settings(settings: Settings, name: str, config: PeftConfig) -> Settings:
    if settings.base_model:
        return settings_for(settings, settings.base_model)
    if not config.base_model_name_or_path:
        raise AdapterError(name, "doesn't name its base. Set SPOUT_BASE_MODEL")
    checked_prefix(config.base_model_name_or_path, f"The base that {name} names")
    return settings_for(settings, *usable_base(config.base_model_name_or_path, config.revision))


@contextmanager
def _as_base_of(name: str) -> Iterator[None]:
    """Say that an error is about the adapter's base, whose name the user may never have typed."""
    try:
        yield
    except SetupError as error:
        problem = str(error).replace("SPOUT_MODEL", "SPOUT_BASE_MODEL")
        raise SetupError(f"The base of {name} can't be used; SPOUT_BASE_MODEL names another. {problem}") from None

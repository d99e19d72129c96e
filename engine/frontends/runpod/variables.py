"""worker-vllm's environment variables, as our settings.

Each one that changes the answer is honoured, or stops the start. Those that only tune speed or logging are ignored.
"""

import atexit
import json
import os
import shlex
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...request.errors import SetupError
from ...request.types import Json
from ...settings import Settings

# RunPod's form writes these for a variable that is left alone.
_UNSET = ("", "none", "auto")
_TRUE, _FALSE = ("true", "1", "yes", "on"), ("false", "0", "no", "off")
# These values change nothing in vLLM, but here they would be refused or would turn off a choice of Spout's.
_NEUTRAL = {
    "MAX_MODEL_LEN": ("-1", "0"),
    "MAX_NUM_BATCHED_TOKENS": ("0",),
    "PIPELINE_PARALLEL_SIZE": ("1",),
    "DATA_PARALLEL_SIZE": ("1",),
    "SEED": ("0",),
    "TOKENIZER_MODE": ("hf",),
    "CONFIG_FORMAT": ("hf",),
    "LOAD_FORMAT": ("hf", "safetensors"),
    "RUNNER": ("generate",),
    "LOGPROBS_MODE": ("raw_logprobs",),
    "RESPONSE_ROLE": ("assistant",),
    "OPENAI_RESPONSE_ROLE": ("assistant",),
    "RAW_OPENAI_OUTPUT": _TRUE,
}


def _switch(text: str) -> bool:
    if text.lower() not in (*_TRUE, *_FALSE):
        raise ValueError(text)
    return text.lower() in _TRUE


def _object(text: str) -> Json:
    if not isinstance(value := json.loads(text), dict):
        raise ValueError(text)
    return value


def _adapters(text: str) -> dict[str, str]:
    if text.startswith(("[", "{")):
        entries = json.loads(text)
        pairs = [(entry["name"], entry["path"]) for entry in (entries if isinstance(entries, list) else [entries])]
    else:
        pairs = [word.partition("=")[::2] for word in shlex.split(text)]
    if len(dict(pairs)) < len(pairs) or not all(part and isinstance(part, str) for pair in pairs for part in pair):
        raise ValueError(text)
    return dict(pairs)


_EXPECTED: dict[Callable[[str], Any], str] = {
    int: "a whole number",
    float: "a number",
    _switch: "true or false",
    _object: "a JSON object",
    _adapters: 'adapters with different names, like [{"name": "pirate", "path": "owner/adapter"}]',
}

# Of two variables for one setting, the later wins, as it does in worker-vllm.
SETTING_VARIABLES = {
    "MODEL_NAME": "model",
    "REVISION": "revision",
    "MODEL_REVISION": "revision",
    "MAX_MODEL_LEN": "max_model_len",
    "QUANTIZATION": "quantization",
    "DTYPE": "dtype",
    "MAX_CONCURRENCY": "max_concurrency",
    "TRUST_REMOTE_CODE": "trust_remote_code",
    "TOOL_CALL_PARSER": "tool_parser",
    "REASONING_PARSER": "reasoning_parser",
    "CHAT_TEMPLATE": "template",
    "CUSTOM_CHAT_TEMPLATE": "template",
    "LORA_MODULES": "loras",
}
ENGINE_VARIABLES: dict[str, tuple[str, Callable[[str], Any]]] = {
    "TENSOR_PARALLEL_SIZE": ("tensor_parallel_size", int),
    "PIPELINE_PARALLEL_SIZE": ("pipeline_parallel_size", int),
    "DATA_PARALLEL_SIZE": ("data_parallel_size", int),
    "ENABLE_EXPERT_PARALLEL": ("enable_expert_parallel", _switch),
    "GPU_MEMORY_UTILIZATION": ("gpu_memory_utilization", float),
    "CPU_OFFLOAD_GB": ("cpu_offload_gb", float),
    "MAX_NUM_BATCHED_TOKENS": ("max_num_batched_tokens", int),
    "ENFORCE_EAGER": ("enforce_eager", _switch),
    "KV_CACHE_DTYPE": ("kv_cache_dtype", str),
    "LORA_DTYPE": ("lora_dtype", str),
    "HF_OVERRIDES": ("hf_overrides", _object),
    "DISABLE_SLIDING_WINDOW": ("disable_sliding_window", _switch),
    "SEED": ("seed", int),
    "SERVED_MODEL_NAME": ("served_model_name", str),
    "OPENAI_SERVED_MODEL_NAME_OVERRIDE": ("served_model_name", str),
}
_ENGINE_ARGUMENTS = (
    *("TOKENIZER_MODE", "CONFIG_FORMAT", "LOAD_FORMAT", "MODEL_LOADER_EXTRA_CONFIG", "HF_CONFIG_PATH", "CODE_REVISION"),
    *("MODEL_IMPL", "ADDITIONAL_CONFIG", "MM_PROCESSOR_KWARGS", "LOGITS_PROCESSORS", "LOGPROBS_MODE"),
    *("MAMBA_CACHE_DTYPE", "MAMBA_SSM_CACHE_DTYPE", "KV_SHARING_FAST_PREFILL", "STRUCTURED_OUTPUTS_CONFIG"),
)
_WITHOUT_EQUIVALENT = (
    *("RESPONSE_ROLE", "OPENAI_RESPONSE_ROLE", "RAW_OPENAI_OUTPUT", "RETURN_TOKENS_AS_TOKEN_IDS", "MIDDLEWARE"),
    *("EXCLUDE_TOOLS_WHEN_TOOL_CHOICE_NONE", "TOOL_SERVER", "IO_PROCESSOR_PLUGIN", "MEDIA_IO_KWARGS"),
    *("INTERLEAVE_MM_STRINGS", "SKIP_TOKENIZER_INIT", "RUNNER", "CONVERT", "POOLER_CONFIG", "CALCULATE_KV_SCALES"),
    *("OVERRIDE_ATTENTION_DTYPE", "SCHEDULER_CLS", "WORKER_CLS", "WORKER_EXTENSION_CLS"),
)
# What to do in place of each variable that stops the start.
REFUSED_VARIABLES = {
    **{name: f"Give it as {name.lower()} in SPOUT_ENGINE_ARGS" for name in _ENGINE_ARGUMENTS},
    **dict.fromkeys(_WITHOUT_EQUIVALENT, "No SPOUT_ setting does what it does"),
    **dict.fromkeys(
        ("TOKENIZER", "TOKENIZER_NAME", "TOKENIZER_REVISION"),
        "Put that tokenizer's files in the folder that SPOUT_MODEL names, or its chat template in SPOUT_TEMPLATE",
    ),
    **dict.fromkeys(("GENERATION_CONFIG", "OVERRIDE_GENERATION_CONFIG"), "Give its values in SPOUT_DEFAULTS"),
    **dict.fromkeys(("ROPE_SCALING", "ROPE_THETA"), "Give it under hf_overrides in SPOUT_ENGINE_ARGS"),
    **dict.fromkeys(("DEFAULT_MM_LORAS", "QLORA_ADAPTER_NAME_OR_PATH"), "Name the adapter in SPOUT_LORAS"),
    **dict.fromkeys(("VLLM_EXTRA_ARGS", "VLLM_CONFIG_FILE"), "Give its options as settings, or in SPOUT_ENGINE_ARGS"),
    "CHAT_TEMPLATE_CONTENT_FORMAT": "Spout finds the format from the template, which SPOUT_TEMPLATE can replace",
    "TOOL_PARSER_PLUGIN": "Name one of vLLM's own parsers in SPOUT_TOOL_PARSER",
}


def worker_vllm_settings(flags: Json) -> Settings:
    """Flags come first, then our variables, then worker-vllm's. Adapters and engine arguments are merged by name."""
    ours, variables = Settings(**flags).model_dump(exclude_unset=True), _variables()
    sources = {setting: name for name, setting in SETTING_VARIABLES.items() if name in variables}
    theirs: Json = {setting: variables[name] for setting, name in sources.items() if setting not in ours}
    if "template" in theirs:
        theirs["template"] = _template_file(theirs["template"])
    merged = {
        "loras": _parse("LORA_MODULES", variables.get("LORA_MODULES", "[]"), _adapters),
        "engine_args": {
            argument: value
            for name, (argument, parse) in ENGINE_VARIABLES.items()
            if name in variables and (value := _parse(name, variables[name], parse)) is not False
        },
    }
    try:
        settings = Settings(**theirs | ours | {name: given | ours.get(name, {}) for name, given in merged.items()})
    except SetupError as error:  # Our own values passed above, so the bad one is worker-vllm's.
        label, _, problem = str(error).partition(": ")
        raise SetupError(f"{sources.get(label.removeprefix('SPOUT_').lower(), label)}: {problem}") from None
    _refuse_unsupported(variables, settings)
    return settings


def _variables() -> dict[str, str]:
    values = {name: value.strip() for name, value in os.environ.items()}
    return {name: value for name, value in values.items() if value.lower() not in (*_UNSET, *_NEUTRAL.get(name, ()))}


def _parse(name: str, text: str, parse: Callable[[str], Any]) -> Any:
    try:
        return parse(text)
    except (ValueError, TypeError, KeyError, RecursionError):
        raise SetupError(f"{name}: should be {_EXPECTED[parse]}, not {text[:100]}") from None


def _template_file(template: str) -> str:
    """worker-vllm takes a template's path or its text, and our setting takes only a path."""
    if "{" not in template or os.path.isfile(template):
        return template
    with tempfile.NamedTemporaryFile(prefix="spout-", suffix=".jinja", delete=False) as file:
        file.write(os.fsencode(template))
        os.fchmod(file.fileno(), 0o644)  # A file that only root can read would keep the image's worker root.
    atexit.register(Path(file.name).unlink, missing_ok=True)
    return file.name


def _refuse_unsupported(variables: dict[str, str], settings: Settings) -> None:
    # The model's own tokenizer is the one that Spout uses anyway.
    own = dict.fromkeys(("TOKENIZER", "TOKENIZER_NAME"), settings.model)
    own["TOKENIZER_REVISION"] = settings.model_revision or "main"
    problems = [
        f"{name} is a variable of worker-vllm that Spout doesn't apply. {advice}. Unset {name} to start."
        for name, advice in REFUSED_VARIABLES.items()
        if (value := variables.get(name)) and value != own.get(name)
        if name == "RAW_OPENAI_OUTPUT" or value.lower() not in (*_FALSE, "{}", "[]")  # Only that one is on by default.
    ]
    if problems:
        raise SetupError("\n".join(problems))

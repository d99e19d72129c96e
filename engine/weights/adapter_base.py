"""Whether an adapter fits its base, judged from the base's config and safetensors headers."""

import math
import re
from pathlib import Path

from safetensors import safe_open

from ..request.bucket_url import printable
from ..request.errors import SetupError
from .adapters import EMBEDDINGS, MERGE, Adapter, AdapterError, LoraModule, NeedsMerge, added_tokens
from .formats import Checkpoint, read_json
from .lineage import names_match
from .tensors import Tensor, read_headers

# The families in which vLLM puts a LoRA on the embeddings and the output head. Mistral and Qwen2 are not among them.
EMBEDDING_LORA = ("LlamaForCausalLM", "Phi3ForCausalLM", "Qwen3ForCausalLM", "GraniteForCausalLM")
# Without this engine argument, vLLM skips a LoRA on the embeddings. With it, vLLM refuses prompt_logprobs.
EMBEDDING_ARGUMENT = "enable_lora_embedding_modules"

_LANGUAGE_MODEL = re.compile(r"(.*\.)?(language_model|text_model|llm)\..*|model\.layers\..*|lm_head")
# vLLM can't apply LoRA here: it fuses experts by family, folds kv_b_proj into attention, and skips the rest.
_UNAPPLIED = re.compile(r"(.*\.)?(experts|mtp|kv_b_proj|mixer\.gate)(\..*)?")

Shape = tuple[int, ...]


class AdapterBase:
    def __init__(self, names: list[str], checkpoint: Checkpoint, tokenizer: Path, adapts_embeddings: bool) -> None:
        """The first of `names` is the base's own. `tokenizer` is the folder of the one that serves all adapters."""
        self.name, self._names, self.adapts_embeddings = names[0], names, adapts_embeddings
        self._tensors = read_headers(checkpoint.files)
        self._config = checkpoint.config
        self._multimodal = bool(self._config.keys() & {"vision_config", "audio_config"})
        self._shapes = _layer_shapes(checkpoint, self._tensors)
        if checkpoint.format == "bitsandbytes" or not self._shapes:
            raise SetupError(
                f"Adapters can't be checked against {self.name}. Use a base in safetensors that isn't bitsandbytes. "
                "If the model is an adapter, SPOUT_BASE_MODEL names its base."
            )
        if "lm_head" not in self._shapes and "model.embed_tokens" in self._shapes:  # A tied head isn't saved.
            self._shapes["lm_head"] = self._shapes["model.embed_tokens"]
        self._vocabulary_size = (self._config.get("text_config") or self._config).get("vocab_size", math.inf)
        try:
            self._tokens = added_tokens(tokenizer)
            vocabulary = read_json(tokenizer / "tokenizer.json").get("model", {}).get("vocab")
            self._ordinary_tokens = len(vocabulary) if vocabulary else self._vocabulary_size
        except (ValueError, TypeError, LookupError) as error:
            raise SetupError(f"The tokenizer in {tokenizer} can't be read: {error!r}") from None

    def check(self, adapter: Adapter) -> None:
        """Raise `AdapterError` unless vLLM would apply the whole adapter to this base."""
        for name, module in adapter.modules.items():
            if problem := self._problem(adapter, name, module):
                raise (NeedsMerge if problem.endswith(MERGE) else AdapterError)(adapter.name, problem)
        for number, text in adapter.added_tokens.items():
            # A tokenizer can list one of the ordinary tokens as an added one too.
            if self._tokens.get(number, text if number < self._ordinary_tokens else None) != text:
                raise AdapterError(
                    adapter.name,
                    f"has the token {text}, which the served tokenizer lacks. "
                    "An adapter's own tokenizer is used only where the adapter is SPOUT_MODEL",
                )
            if number >= self._vocabulary_size and any(text in source for source in adapter.chat_templates.values()):
                raise AdapterError(adapter.name, f"has {text} in its chat template, but the base has no such token")

    def other_base(self, adapter: Adapter) -> str | None:
        """The base that a caller's adapter names, unless that is this model or a copy."""
        trained_on = adapter.config.base_model_name_or_path
        return printable(trained_on) if trained_on and not names_match(trained_on, self._names) else None

    def _problem(self, adapter: Adapter, name: str, module: LoraModule) -> str | None:
        if self._multimodal and not _LANGUAGE_MODEL.fullmatch(name):
            # Training on text alone leaves a vision tower's LoRA at zero, and then nothing is lost.
            outside = f"changes {name}, but vLLM applies LoRA only to the language model. {MERGE}"
            return outside if module.is_trained else None
        if _UNAPPLIED.fullmatch(name):
            return f"changes {name}, a kind of layer that can't take a LoRA here. {MERGE}"
        trained_on = adapter.config.base_model_name_or_path
        wrong_base = f"It was trained on {printable(trained_on)}" if trained_on else "It was trained on another base"
        shape = self._shape(name)
        if shape is None:
            return f"changes {name}, which the base doesn't have. {wrong_base}, or saved under other layer names"
        if module.saved_base and shape[0] != module.shape[0] and shape[1:] == module.shape[1:]:
            return f"has {module.shape[0]} tokens in {name}, and the base has {shape[0]}. {MERGE}"
        if shape != module.shape:
            return (
                f"doesn't fit the base: {name} is {module.shape} in the adapter and {shape} in the base. {wrong_base}"
            )
        layer = name.rpartition(".")[2]
        if module.is_embedding or layer in EMBEDDINGS:
            known = layer in EMBEDDINGS and module.is_embedding == (layer == "embed_tokens")
            if not known or not set(self._config.get("architectures") or ()) & set(EMBEDDING_LORA):
                return f"changes {name}, and this family takes no LoRA on its embeddings or output head. {MERGE}"
            if adapter.config.ensure_weight_tying:
                return f"ties its LoRA on the embeddings to the output head (ensure_weight_tying), unlike vLLM. {MERGE}"
            if not self.adapts_embeddings:
                return f"changes {name}, which needs {EMBEDDING_ARGUMENT} in the deployment's SPOUT_ENGINE_ARGS"
            if self._was_edited(name, module.saved_base):
                return f"was trained with other weights in {name} than the base has, and vLLM uses the base's. {MERGE}"
        return None

    def _was_edited(self, name: str, saved: Tensor | None) -> bool:
        """Every value is compared, as an edit often changes only the rows of a few tokens."""
        is_tied = name == "lm_head" and not any(key.startswith("lm_head.") for key in self._tensors)
        own = self._tensors.get("model.embed_tokens.weight" if is_tied else f"{name}.weight")
        return bool(saved and own and saved.is_float and own.is_float and not saved.matches(own))

    def _shape(self, name: str) -> Shape | None:
        """transformers renames a vision model's layers as it loads them, and vLLM knows both names."""
        names = [name]
        if self._multimodal and name.startswith(prefix := "model.language_model."):
            names += [saved + name.removeprefix(prefix) for saved in ("language_model.model.", "model.")]
        return next((self._shapes[name] for name in names if name in self._shapes), None)


def _layer_shapes(checkpoint: Checkpoint, tensors: dict[str, Tensor]) -> dict[str, Shape]:
    """Each matrix's (outputs, inputs), as it was before any packing."""
    shapes: dict[str, Shape] = {}
    for key, tensor in tensors.items():
        layer, _, kind = key.rpartition(".")
        if len(tensor.shape) != 2:
            continue
        rows, columns = tensor.shape
        if kind in ("weight", "weight_packed") and tensor.dtype == "U8":  # Two 4-bit floats to a byte.
            shapes[layer] = (rows, 2 * columns)
        elif kind == "weight":
            shapes[layer] = (rows, columns)
        elif kind == "weight_packed" and (saved := tensors.get(f"{layer}.weight_shape")):
            with safe_open(saved.path, "numpy") as file:
                shapes[layer] = tuple(file.get_tensor(f"{layer}.weight_shape").tolist())
        elif kind == "qweight" and (scales := tensors.get(f"{layer}.scales")):
            # GPTQ packs the inputs into 32-bit words, and AWQ the outputs.
            outputs = scales.shape[-1]
            shapes[layer] = (
                outputs,
                rows * 32 // checkpoint.quantization.get("bits", 4) if columns == outputs else rows,
            )
    return shapes

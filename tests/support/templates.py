"""Small chat templates for tests, and tokenizers to hold them."""

import re
from functools import cache

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
LIST_TOOLS = "{% if tools %}Tools: {{ tools | tojson }}\n{% endif %}"


def writing_calls(call, pair="", tools=LIST_TOOLS):
    """ChatML that writes each call as `call`, in which NAME, JSON and PAIRS are filled in.

    PAIRS is `pair` for each argument, with KEY and VALUE filled in. QUOTED is the value as JSON.
    """
    pair = pair.replace("KEY", "{{ key }}").replace("VALUE", "{{ value }}").replace("QUOTED", "{{ value | tojson }}")
    call = call.replace("{NAME", "{{ '{' }}NAME").replace("{PAIRS", "{{ '{' }}PAIRS")
    call = call.replace("NAME", "{{ c.function.name }}").replace("JSON", "{{ c.function.arguments | tojson }}")
    call = call.replace("PAIRS", "{% for key, value in c.function.arguments.items() %}" + pair + "{% endfor %}")
    calls = "{% for c in m.tool_calls or [] %}" + call + "{% endfor %}"
    return tools + CHATML.replace("{{ m.content }}", "{{ m.content }}" + calls)


HERMES_CALL = '{"name": "NAME", "arguments": JSON}'
HERMES = writing_calls(f"<tool_call>\n{HERMES_CALL}\n</tool_call>")


def byte_tokenizer(template, *tokens):
    """One token for each byte. `tokens`, and whatever looks like `<|this|>` in the template, are special tokens."""
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: number for number, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(sorted({*tokens, *re.findall(r"<[|｜][\w▁:]+[|｜]>", str(template))}))
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", chat_template=template)


@cache
def tokenizer_folder(name):
    from engine import Settings
    from engine.weights.download import download_files
    from engine.weights.hub import list_repository

    listing = list_repository(f"HuggingFaceTB/{name}")
    names = [file.rfilename for file in listing.siblings]
    small = [file for file in names if "/" not in file and file.endswith((".json", ".jinja", "merges.txt"))]
    return str(download_files(f"HuggingFaceTB/{name}", listing.sha, small, Settings().hub_cache))


@cache
def hub_tokenizer(name):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(tokenizer_folder(name))

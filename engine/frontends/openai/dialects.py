"""Values that clients of vLLM, llama.cpp, tabbyAPI and text-generation-webui send in forms of their own."""

from typing import Any

from ...errors import RequestError
from ...limits import Json, parse_json

_STRUCTURED_OUTPUTS = {"json": "guided_json", "regex": "guided_regex", "choice": "guided_choice"}
# SillyTavern sends every sampler's settings. They mean nothing while all of the fields on the left are off.
_SETTINGS_OF = {
    ("dry_multiplier",): ("dry_base", "dry_allowed_length", "dry_sequence_breakers", "dry_penalty_last_n", "dry_range"),
    ("xtc_probability",): ("xtc_threshold",),
    ("mirostat", "mirostat_mode"): ("mirostat_tau", "mirostat_eta"),
}
_BANNED = -100


def in_our_forms(body: Json) -> Json:
    body = dict(body)
    for switches, settings in _SETTINGS_OF.items():
        if not any(map(body.get, switches)):
            for name in settings:
                body.pop(name, None)
    if isinstance(breakers := body.get("dry_sequence_breakers"), str):
        array = breakers if breakers.lstrip().startswith("[") else f"[{breakers}]"
        body["dry_sequence_breakers"] = parse_json(array, "dry_sequence_breakers")
    if body.get("best_of") == body.get("n"):
        body.pop("best_of", None)
    _unwrap_structured_outputs(body)
    _merge_token_bans(body)
    _guidance_as_mix(body)
    return body


def _unwrap_structured_outputs(body: Json) -> None:
    if isinstance(options := body.get("structured_outputs"), dict):
        given = [name for name, value in options.items() if value]
        if len(given) == 1 and given[0] in _STRUCTURED_OUTPUTS:
            body[_STRUCTURED_OUTPUTS[given[0]]] = body.pop("structured_outputs")[given[0]]


def _merge_token_bans(body: Json) -> None:
    """`logit_bias` can be a list of pairs, where false bans a token. `custom_token_bans` lists ids."""
    bias: Any = body.get("logit_bias") or {}
    if isinstance(bias, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in bias):
        bias = {str(token): _BANNED if value is False else value for token, value in bias}
    if bans := body.pop("custom_token_bans", None):
        tokens = [str(token).strip() for token in (bans if isinstance(bans, list) else str(bans).split(","))]
        if not all(token.isdecimal() for token in tokens if token):
            raise RequestError("custom_token_bans", "should be token ids, as a list or with commas between them")
        if isinstance(bias, dict):
            bias = bias | dict.fromkeys(filter(None, tokens), _BANNED)
    body["logit_bias"] = bias or None


def _guidance_as_mix(body: Json) -> None:
    """Classifier-free guidance on a raw prompt is a mix with a negative alpha."""
    name = "cfg_scale" if "cfg_scale" in body else "guidance_scale"
    if (scale := body.get(name, 1)) == 1:
        body.pop("negative_prompt", None)
    elif (
        isinstance(scale, int | float) and body.get("negative_prompt") and not body.keys() & {"messages", "mix_prompt"}
    ):
        body |= {"mix_prompt": body.pop("negative_prompt"), "mix_alpha": 1 - body.pop(name)}

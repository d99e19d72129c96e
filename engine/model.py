"""A loaded model's parts, put together: it prepares a request, and then generates its answers."""

import asyncio
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import aclosing
from dataclasses import asdict, dataclass, replace
from typing import Any

from .backend.protocol import Backend, DecodeParams, Phase, TokenMask
from .backend.vllm.hardware import find_hardware
from .backend.vllm.parsers import find_parser, load_parser
from .backend.vllm.reasoning import choose_thinking_format
from .backend.vllm.startup import Startup
from .compat import released_names
from .decoding.answer import Answer, token_logprobs
from .decoding.bans import BannedStrings
from .decoding.harmony import CALL_END, HarmonyOutputFormat
from .decoding.heal import HealingPrefix, remove_last_token
from .decoding.output_format import OutputFormat
from .decoding.reasoning import Markers
from .decoding.text import Detokenizer
from .decoding.thinking import Thinking
from .decoding.vocabulary import Vocabulary
from .errors import RequestError
from .limits import MAX_STOP_TOKENS
from .outputs import Chunk, Summary, TokenLogprob
from .prompt.prompter import ModelInput, Prompter
from .request import Request, settle_seed
from .settings import DEFAULT_SYSTEM_PROMPTS, Settings, installed_device
from .stream import Stream

__getattr__ = released_names(__name__)


@dataclass
class PreparedRequest:
    """A request that has been tokenised and checked. All of its choices share this."""

    input: ModelInput
    params: DecodeParams
    output_format: OutputFormat
    healing: HealingPrefix | None
    bans: BannedStrings | None = None
    prompt_logprobs: list[TokenLogprob] | None = None
    thinking: Thinking | None = None


class Model:
    backend: Backend
    """Set once vLLM is up. The other parts are made first, so that a bad template fails early."""

    def __init__(self, settings: Settings, tokenizer: Any, vocabulary_size: int, end_tokens: Iterable[int]) -> None:
        self.name = settings.model_name
        self.tokenizer = tokenizer
        self.vocabulary_size = vocabulary_size
        self.vocabulary = Vocabulary(tokenizer.backend_tokenizer, vocabulary_size)
        self.prompter = Prompter(
            tokenizer,
            settings.template,
            end_tokens,
            DEFAULT_SYSTEM_PROMPTS.get(self.name, ""),
            lambda source: choose_thinking_format(source, tokenizer, settings.reasoning_parser),
        )
        form, added_tokens = self.prompter.thinking.format, tokenizer.get_added_vocab()
        self._markers = Markers(form, added_tokens) if form else None
        self._harmony = bool(form and form.channels)
        if self._harmony and CALL_END in added_tokens:  # Some of gpt-oss's checkpoints leave it out.
            self.prompter.end_tokens |= {added_tokens[CALL_END]}
        self.tool_parser = find_parser(self.prompter.template.sample_calls, tokenizer, settings.tool_parser)
        self.startup_phases: dict[str, float] = {}

    def known(self, tokens: Iterable[int]) -> frozenset[int]:
        """Some checkpoints name an end token that their model doesn't have."""
        return frozenset(token for token in tokens if 0 <= token < self.vocabulary_size)

    def check_token_ids(self, field: str, tokens: Iterable[int]) -> None:
        """vLLM's worker would crash on an id outside the vocabulary."""
        if not all(0 <= token < self.vocabulary_size for token in tokens):
            raise RequestError(field, f"has a token id outside the vocabulary of {self.vocabulary_size}")

    def prepare(self, request: Request) -> PreparedRequest:
        """This can take a while, so call it in a thread."""
        for field in ("prompt_token_ids", "logit_bias", "allowed_token_ids", "stop_token_ids"):
            self.check_token_ids(field, getattr(request, field) or ())
        self.backend.check(request)
        if self._harmony and request.offers_tools:
            output_format: OutputFormat = HarmonyOutputFormat(request)
        else:
            output_format = output_format_for(request, self.tool_parser, self.tokenizer)
        model_input = self.prompter.prepare(request, self.backend.context)
        if max(map(max, model_input.sequences)) >= self.vocabulary_size:
            raise RequestError("prompt", "has a token that the tokenizer knows and the model doesn't")
        if len(model_input.end_tokens - self.prompter.end_tokens) > MAX_STOP_TOKENS:
            raise RequestError("stop_token_ids", f"and the tokens in stop are past the limit of {MAX_STOP_TOKENS}")
        room = self.backend.context - max(map(len, model_input.sequences))
        if request.min_tokens > room:
            raise RequestError("min_tokens", f"is {request.min_tokens}, but the context has room for only {room}")
        params = DecodeParams(
            request=request,
            sequences=model_input.sequences,
            max_tokens=min(request.max_new_tokens, room),
            min_tokens=request.min_tokens,
            seed=settle_seed(request.seed),
            end_tokens=self.known(model_input.end_tokens),
            dry_breakers=self._sequence_breakers(request) if request.dry_multiplier else None,
        )
        healing, thinks = None, model_input.phase is not Phase.ANSWER
        # After thinking, the answer goes on from no text but its prefix.
        if request.token_healing and (model_input.after_thinking or not thinks):
            params, healing = remove_last_token(params, self.vocabulary, self.prompter.control_tokens)
        bans = None
        if request.banned_strings:
            healed = model_input.sequences[0][-1] if healing else None
            pieces, prefix = self._pieces(request), request.answer_prefix or ""
            bans = BannedStrings(request.banned_strings, self.vocabulary, pieces, prefix, healed)
        thinking = None
        if self._markers and thinks:
            lengths = [len(ids) - model_input.after_thinking for ids in model_input.sequences]
            encode = self.prompter.encode_continuation
            thinking = Thinking(self._markers, self._pieces(request), model_input.phase, lengths, encode, bans)
        return PreparedRequest(model_input, params, output_format, healing, bans, thinking=thinking)

    async def compile(self, prepared: PreparedRequest) -> None:
        """Add the grammar, if the request needs one."""
        if constraint := prepared.output_format.constraint:
            grammar = await self.backend.compile_grammar(constraint, prepared.params.request.answer_prefix or "")
            prepared.params = replace(prepared.params, schema=grammar)

    async def generate(
        self, prepared: PreparedRequest, choice: int, stream: Stream, arrived: float, on_step: Callable[[], object]
    ) -> Chunk:
        """Write one answer to `stream`, and return its last chunk. Each further choice takes the next seed."""
        params = replace(prepared.params, seed=prepared.params.seed + choice)
        request, prompt = params.request, prepared.input.sequences[0]
        if request.return_token_ids:
            stream.attach("prompt_token_ids", prompt)
        if request.prompt_logprobs is not None:
            stream.attach("prompt_logprobs", await self._score_prompt(prepared, request.prompt_logprobs))
        splitter = prepared.thinking.splitter(params) if prepared.thinking else None
        answer = Answer(params, self._detokenizer(prepared), prepared.output_format, splitter)
        first_token = 0.0
        if prepared.thinking:
            steps = prepared.thinking.decode(self.backend, params, answer.begin)
        else:
            steps = prepared.bans.decode(self.backend, params) if prepared.bans else self.backend.tokens(params)
        async with aclosing(steps):
            async for step in steps:
                on_step()
                first_token = first_token or time.perf_counter()
                before = answer.tokens
                reasoning, text = answer.push(step)
                if request.return_token_ids:  # Tokens after a stop string are not part of the answer.
                    stream.attach("token_ids", step.tokens[: answer.tokens - before])
                if step.logprobs:
                    stream.attach("logprobs", token_logprobs(step.logprobs[: answer.tokens - before], self.vocabulary))
                stream.write(text, reasoning)
                if answer.ended:
                    break
        reasoning, text, calls = await answer.finish()
        summary = Summary(
            finish_reason="tool_calls" if calls else "stop" if answer.ended else "length",
            prompt_tokens=len(prompt),
            completion_tokens=answer.tokens,
            seed=params.seed,
            time_to_first_token=first_token - arrived,
            tokens_per_second=answer.tokens / (time.perf_counter() - arrived),
            dropped_messages=prepared.input.dropped_messages,
            reasoning_tokens=answer.reasoning_tokens,
            stopped_while_thinking=answer.stopped_while_thinking,
        )
        return Chunk(text, summary, calls, stop_reason=answer.stop_reason, reasoning=reasoning)

    def _sequence_breakers(self, request: Request) -> TokenMask:
        """The tokens that hold one of DRY's breakers. For a breaker that no token holds, the last of its own."""
        found = [(breaker, self.vocabulary.search.containing(breaker)) for breaker in request.dry_sequence_breakers]
        return self.vocabulary.mask(
            *(tokens if len(tokens) else self.prompter.encode(f"a{breaker}")[-1:] for breaker, tokens in found)
        )

    def _pieces(self, request: Request) -> Sequence[bytes]:
        # Some families mark a tool call with a special token.
        special = request.offers_tools or not request.skip_special_tokens
        return self.vocabulary.pieces_with_special if special else self.vocabulary.pieces

    def _detokenizer(self, prepared: PreparedRequest) -> Detokenizer:
        request, healing = prepared.params.request, prepared.healing
        new_turn = request.is_chat and not (request.continue_final_message or request.answer_prefix or healing)
        return Detokenizer(
            self._pieces(request),
            prepared.input.stops,
            healed=healing.removed if healing else b"",
            strip_space=self.vocabulary.pads_start and new_turn,
        )

    async def _score_prompt(self, prepared: PreparedRequest, count: int) -> list[TokenLogprob]:
        """A pass of its own, so that it is the same with healing and mixing. The answer reuses its KV cache."""
        if prepared.prompt_logprobs is None:
            ids = prepared.input.sequences[0]
            positions = await self.backend.prompt_logprobs(ids, count, prepared.params.request.cache_salt)
            first = TokenLogprob(ids[0], self.vocabulary.pieces_with_special[ids[0]])
            prepared.prompt_logprobs = [first, *await asyncio.to_thread(token_logprobs, positions, self.vocabulary)]
        return prepared.prompt_logprobs


def output_format_for(request: Request, parser: str | None, tokenizer: Any) -> OutputFormat:
    return OutputFormat(request, load_parser(parser, tokenizer) if request.offers_tools else None)


def load_model(
    settings: Settings, loop: asyncio.AbstractEventLoop, on_failure: Callable[[str], None], metrics: bool
) -> Model:
    """Start the backend on `loop`, which runs in another thread. `on_failure` is told if it later dies."""
    with Startup(settings, loop) as startup:
        model, backend = startup.load(lambda *parts: Model(settings, *parts), on_failure, metrics)
        model.backend = backend
    model.startup_phases = startup.phases.seconds
    return model


def describe_hardware() -> dict[str, Any]:
    """What is known about the device, which needs no model."""
    return {
        name: value for name, value in asdict(find_hardware(installed_device())).items() if value not in ("", 0, (0, 0))
    }

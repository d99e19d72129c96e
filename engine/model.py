"""A loaded model's parts, and the plan that they make for a request."""

from collections.abc import AsyncGenerator, Iterable
from dataclasses import dataclass
from typing import Any

from .backend.client import Backend
from .decoding.heal import heal, reopen
from .decoding.mix import mix
from .decoding.task import Task
from .prompt import Prompter
from .request import Request, RequestError, settle_seed
from .settings import DEFAULT_SYSTEM_PROMPTS, Settings
from .structured import Structure, choose_parser
from .text import TextStage
from .vocabulary import Vocabulary


@dataclass(frozen=True)
class Plan:
    """A request that has passed every check. Nothing runs until `steps` is iterated."""

    task: Task
    steps: AsyncGenerator[list[int], None]
    text: TextStage
    structure: Structure
    prompt_tokens: int
    dropped_messages: int


class Model:
    backend: Backend
    """Set once vLLM is up. The other parts are made first, so that a bad template fails early."""

    def __init__(self, settings: Settings, tokenizer: Any, vocabulary_size: int, end_tokens: Iterable[int]) -> None:
        self.name = settings.model_name
        self.tokenizer = tokenizer
        self.vocabulary_size = vocabulary_size
        self.vocabulary = Vocabulary(tokenizer.backend_tokenizer, vocabulary_size)
        self.prompter = Prompter(tokenizer, settings.template, end_tokens, DEFAULT_SYSTEM_PROMPTS.get(self.name, ""))
        template = self.prompter.template
        self.tool_parser = choose_parser(template.source, template.takes_tools, settings.tool_parser)

    def known(self, tokens: Iterable[int]) -> frozenset[int]:
        """Some checkpoints name an end token that their model doesn't have."""
        return frozenset(token for token in tokens if 0 <= token < self.vocabulary_size)

    def plan(self, request: Request) -> Plan:
        structure = Structure(request, self.tool_parser, self.tokenizer)
        prompt = self.prompter.prepare(request, self.backend.context)
        if max(map(max, prompt.sequences)) >= self.vocabulary_size:
            raise RequestError("prompt", "has a token that the tokenizer knows and the model doesn't")
        room = self.backend.context - max(map(len, prompt.sequences))
        if request.min_tokens > room:
            raise RequestError("min_tokens", f"is {request.min_tokens}, but the context has room for only {room}")
        task = Task(
            request=request,
            sequences=prompt.sequences,
            max_tokens=min(request.max_new_tokens, room),
            min_tokens=request.min_tokens,
            seed=settle_seed(request.seed),
            end_tokens=self.known(prompt.end_tokens),
            schema=structure.schema,
        )
        self.backend.check(task)

        wound = None
        if request.token_healing:
            task, wound = reopen(task, self.vocabulary, self.prompter.control_tokens)
        if request.mixes:
            steps = mix(self.backend, task, wound)
        else:
            steps = heal(self.backend, task, wound) if wound else self.backend.tokens(task)
        text = TextStage(
            # Some families mark a tool call with a special token.
            self.vocabulary.pieces_with_special if request.offers_tools else self.vocabulary.pieces,
            prompt.stops,
            healed=wound.removed if wound else b"",
            strip_space=self.vocabulary.pads_start and not request.prompt_template and not wound,
        )
        return Plan(task, steps, text, structure, len(prompt.sequences[0]), prompt.dropped_messages)

"""A streaming Cog model on Spout. This file is yours to edit, and README.md lists the other inputs.

Cog reads the inputs without running the file. Keep their defaults plain literals, with no escape such as \\n.
"""

import cog
from cog import BasePredictor, ConcatenateIterator, Input
from spout.frontends.cog.prediction import check_health, set_up, start_prediction

# Any of Spout's settings, or a default for a request field. A SPOUT_ variable wins over each.
SETTINGS = {
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "max_model_len": 2048,
}


class Predictor(BasePredictor):
    def setup(self, weights: cog.Path | str | None = None) -> None:
        self.engine = set_up(self, weights, **SETTINGS)

    def healthcheck(self) -> bool:
        return check_health(self.engine)

    @cog.streaming
    @cog.concurrent(max=64)
    async def predict(
        self,
        prompt: str = Input(description="The text to answer or continue. This or messages is needed.", default=""),
        system_prompt: str | None = Input(
            description="Instructions that come before the conversation.", default="You are a pirate."
        ),
        messages: list[dict] | None = Input(
            description="A conversation, as OpenAI-style roles and contents.", default=None
        ),
        max_new_tokens: int = Input(description="The most tokens to write, clamped to the context.", default=512, ge=1),
        temperature: float = Input(description="Randomness. 0 is greedy.", default=0.2, ge=0.0, le=2.0),
        top_p: float = Input(
            description="Sample from the likeliest tokens that add up to this.", default=0.95, ge=0.0, le=1.0
        ),
        top_k: int = Input(description="Sample from this many tokens. 0 or -1 is off.", default=50, ge=-1),
        repetition_penalty: float = Input(
            description="Penalty on tokens in the prompt or answer.", default=1.0, ge=0.01, le=10.0
        ),
        stop: list[str] | str | None = Input(description="Strings that end the answer, unsent.", default=None),
        seed: int | None = Input(description="Repeats an answer. Unset or -1 is random.", default=None, ge=-1),
        response_format: dict | str | None = Input(
            description="Constrains the answer to JSON, as in OpenAI's API.", default=None
        ),
        tools: list[dict] | str | None = Input(description="Functions that the model may call.", default=None),
        max_tokens: int | None = Input(description="Another name for max_new_tokens.", default=None, ge=1),
    ) -> ConcatenateIterator[str]:
        """Return the stream. Cog would collect the whole answer if this yielded it."""
        inputs = {name: value for name, value in locals().items() if name != "self"}
        return start_prediction(self.engine, inputs, self.scope.record_metric)

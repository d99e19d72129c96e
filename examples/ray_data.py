"""Answer the `prompt` column of a data set with Ray Data: `python examples/ray_data.py IN.parquet OUT`."""

import asyncio
import sys
from collections.abc import Iterable
from typing import Any

from engine import Engine, EngineError, Request, SpoutError


class Answer:
    """Ray makes one in each actor, so an actor loads the model once."""

    def __init__(self, engine: Engine | None = None) -> None:
        self.engine = engine or Engine()

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        texts, finish_reasons, errors = zip(*asyncio.run(self._answer_all(batch["prompt"])), strict=True)
        return batch | {"text": list(texts), "finish_reason": list(finish_reasons), "error": list(errors)}

    async def _answer_all(self, prompts: Iterable[str]) -> list[tuple[str, str, str]]:
        return await asyncio.gather(*map(self._answer, prompts))

    async def _answer(self, prompt: str) -> tuple[str, str, str]:
        """With empty strings in place of nulls, a column has the same type in every batch."""
        try:
            answer = await self.engine.agenerate(Request(prompt))
        except EngineError:  # A dead engine is no fault of the row.
            raise
        except SpoutError as error:
            return "", "", str(error)
        return answer.text, answer.summary.finish_reason if answer.summary else "", ""


def with_ray(source: str, folder: str) -> None:
    import ray

    ray.init(include_dashboard=False)
    gpus = int(ray.cluster_resources().get("GPU", 0))
    actors = ray.data.ActorPoolStrategy(size=gpus or 1)
    answers = ray.data.read_parquet(source).map_batches(Answer, batch_size=512, compute=actors, num_gpus=min(gpus, 1))
    answers.write_parquet(folder)


def main(engine: Engine) -> None:
    """Without arguments, try one batch in this process. It needs no Ray."""
    for name, column in Answer(engine)({"prompt": ["What is the capital of France?", ""]}).items():
        print(f"{name}: {column}")


if __name__ == "__main__":
    if sys.argv[1:]:
        with_ray(*sys.argv[1:])
    else:
        with Engine() as engine:
            main(engine)

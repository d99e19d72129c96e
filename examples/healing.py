"""The same prompts, continued with and without token healing."""

from engine import Engine, Request


def main(engine: Engine) -> None:
    for prompt in ("He was born in the Scottish town of Auchtermuchty, where ", "The link is http:"):
        for healing in (False, True):
            request = Request(prompt, prompt_template="{prompt}", token_healing=healing, temperature=0, max_tokens=8)
            print(f"{'healed' if healing else 'plain '} {prompt[-12:] + engine.generate(request).text!r}")


if __name__ == "__main__":
    with Engine() as engine:
        main(engine)

"""One question, answered by blends of two personas."""

from engine import Engine, Request


def main(engine: Engine) -> None:
    for alpha in (0, 0.5, 1):
        request = Request(
            "Describe the sea.",
            system_prompt="You are a marine scientist. Give dry facts.",
            mix_system_prompt="You are a poet. Answer in rhyming verse.",
            mix_alpha=alpha,
            temperature=0,
            max_tokens=16,
        )
        print(f"{alpha:3} {engine.generate(request).text!r}")


if __name__ == "__main__":
    with Engine() as engine:
        main(engine)

"""Several jobs at once, reported as they end."""

from engine import Engine, JobQueue, Request


def main(engine: Engine) -> None:
    with JobQueue(engine) as jobs:
        for country in ("France", "Japan", "Peru"):
            jobs.enqueue(Request(f"What is the capital of {country}?", temperature=0, max_tokens=10), id=country)
        for event in jobs:
            if event.stage == "done":
                print(f"{event.job.id}: {event.error or event.job.text}")


if __name__ == "__main__":
    with Engine() as engine:
        main(engine)

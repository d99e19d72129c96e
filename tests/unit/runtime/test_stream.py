import asyncio

from engine import Stream


def test_the_first_text_goes_at_once_and_held_text_needs_no_later_token():
    async def run():
        stream, wakes = Stream(interval=0.2), asyncio.Queue()
        stream.watch(lambda: wakes.put_nowait(stream.poll()))
        assert wakes.get_nowait() is None
        for text in "abc":
            stream.write(text)
        assert wakes.get_nowait().text == "a" and wakes.empty()
        assert (await wakes.get()).text == "bc"

    asyncio.run(run())

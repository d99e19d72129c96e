"""OpenAI's API, as a translation to `Request` and from `Chunk`."""

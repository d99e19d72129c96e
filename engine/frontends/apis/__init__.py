"""The APIs that Spout imitates, as translations from a body to a `Request`, and from `Chunk`s to events."""

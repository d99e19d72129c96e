"""Front ends. Each only translates to and from `Request` and `Chunk`."""

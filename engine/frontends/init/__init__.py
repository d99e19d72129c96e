"""`spout init`: a Cog project that stands alone."""

from .command import init

__all__ = ["init"]

"""Lossless encodings of one chunk: byte planes, and deltas against an earlier version. See docs/internals/codec.md."""

from p2psync._codec.choice import Element
from p2psync._codec.codec import Codec, CodecError, needs_base

__all__ = ["Codec", "CodecError", "Element", "needs_base"]

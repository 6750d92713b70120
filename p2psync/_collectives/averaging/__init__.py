"""Butterfly all-reduce, for a group that somebody else has formed.

Each member reduces one span of the tensors. The others send it their shares of that span a chunk at a time, and each
share is answered with the chunk's mean. A member that fails costs the round only its own shares and its own span.
"""

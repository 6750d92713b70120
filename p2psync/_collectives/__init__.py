"""Butterfly all-reduce over lanes, for a group that somebody else has formed.

Each member reduces one span of the tensors. The others send it their shares of that span a chunk at a time, and
each share is answered with the chunk's mean. So a share is a request like any other, and the fetcher's schedule
and lane keeping apply to it.
"""

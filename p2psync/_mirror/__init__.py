"""The mirror: it makes one folder equal to another. docs/internals/mirror.md describes it.

sender     scan -> files -> offering            `source` and `watch` apply the rules of checkpoints
between    layout (with its listing), stream
receiver   choice -> receiving -> staging -> output      `updating` drives them
"""

"""`p2psync bench`: what a link will do for its user.

command              the ways to run it: on one machine, with a ticket, or over SSH
probe, responder     the end that leads a measurement and the end that follows. Both are an `end`, and speak `words`
findings, forecast   what follows from their readings, and how long a `load` would take. No I/O
report               the same as text and as JSON

The project's other benchmarks are built from `plain_tcp` and `process` too.
"""

"""`p2psync run --host`: starting a job's other launchers over SSH. See docs/internals/hosts.md."""

FAR_END = "run-end"
"""The hidden command that home starts there."""

"""Starting p2psync on another machine with the system's `ssh`, and carrying lanes over it. See docs/internals/ssh.md.

`place`, `client`, `prompts` and `remote_shell` import next to nothing, so that a login runs while the rest is imported.
"""

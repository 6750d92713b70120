"""The relay, and a node's side of it. docs/internals/relay-protocol.md specifies what they say."""

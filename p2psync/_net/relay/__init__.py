"""The relay, and a node's side of it. docs/relay-protocol.md specifies what they say."""

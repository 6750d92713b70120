"""The handshake, records, messages and tickets. No I/O."""

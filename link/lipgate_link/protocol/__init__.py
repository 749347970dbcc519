"""The wire protocol: packet header, encryption, messages and freshness. No I/O."""

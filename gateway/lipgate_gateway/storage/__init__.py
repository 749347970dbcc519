"""Persistent state. `async_writer` runs `database` on a thread; `backup` copies and restores it."""

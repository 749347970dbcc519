"""Runs the embedded broker in a subprocess: on a busy machine it lags if it shares a GIL with the demo's 50 threads."""

import asyncio
import hmac
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from subprocess import PIPE

from lipgate_errors import ResourceError


class SharedPasswordAccess:
    """Allows every topic to any client with the password. The demo's security does not rely on the broker."""

    def __init__(self, password: str) -> None:
        self._password = password

    def check_password(self, username: str, password: str) -> bool:
        return hmac.compare_digest(password.encode(), self._password.encode())

    def is_topic_allowed(self, username: str, topic: str, is_publish: bool) -> bool:
        return True


@asynccontextmanager
async def start_broker_process(password: str) -> AsyncIterator[str]:
    """Yield the broker's URL.

    The process has its own session, so Ctrl-C does not reach it. It exits when its standard input closes, so it
    never outlives its parent.
    """
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-m", __name__, stdin=PIPE, stdout=PIPE, start_new_session=True
    )
    assert process.stdin and process.stdout
    try:
        process.stdin.write(f"{password}\n".encode())
        url = (await process.stdout.readline()).decode().strip()
        if not url:
            raise ResourceError("the embedded broker did not start")
        yield url
    finally:
        process.stdin.close()
        await process.wait()


async def _serve_until_stdin_closes(password: str) -> None:
    from lipgate_gateway.mqtt.embedded_broker import EmbeddedBroker

    async with EmbeddedBroker(access_control=SharedPasswordAccess(password)) as broker:
        print(broker.url, flush=True)
        await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(_serve_until_stdin_closes(password=sys.stdin.readline().strip()))

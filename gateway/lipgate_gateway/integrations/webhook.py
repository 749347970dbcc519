"""Posts alerts to a URL in order, and retries with exponential backoff."""

import asyncio
import hmac
import logging
from collections.abc import Mapping
from contextlib import suppress
from http import HTTPStatus
from typing import Self, override
from urllib.parse import urlsplit

import aiohttp
import msgspec

from lipgate_gateway.integrations.alert_queue import Alert, AlertQueue
from lipgate_gateway.runtime import GatewayRuntime, RuntimeObserver
from lipgate_gateway.settings import WebhookSettings
from lipgate_gateway.storage.audit_log import AuditRecord
from lipgate_service.logging_setup import LogThrottle

REQUEST_TIMEOUT_S = 10.0
DRAIN_TIMEOUT_S = 1.0
INITIAL_RETRY_DELAY_S = 0.5
MAX_RETRY_DELAY_S = 60.0
RETRYABLE_CLIENT_STATUSES = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
INVALID_BODY_STATUSES = (HTTPStatus.BAD_REQUEST, HTTPStatus.CONTENT_TOO_LARGE, HTTPStatus.UNPROCESSABLE_CONTENT)

logger = logging.getLogger(__name__)


class WebhookSender(RuntimeObserver):
    """An async context manager. `stored_alerts` are those that all webhooks had queued before the restart."""

    def __init__(self, runtime: GatewayRuntime, settings: WebhookSettings, stored_alerts: Mapping[str, Alert]) -> None:
        self._runtime = runtime
        self._settings = settings
        self._queue = AlertQueue(runtime, settings, stored_alerts)
        self._error_message = ""  # of the latest request
        self._alert_queued = asyncio.Event()
        self._queues_drained = asyncio.Event()
        self._log_throttle = LogThrottle()

    async def __aenter__(self) -> Self:
        self._session = aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(REQUEST_TIMEOUT_S))
        self._send_task = asyncio.create_task(self._send_alerts())
        return self

    async def __aexit__(self, *_: object) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._queues_drained.wait(), DRAIN_TIMEOUT_S)
        self._send_task.cancel()
        await self._session.close()

    @override
    def on_audit_record(self, record: AuditRecord) -> None:
        self._queue.add_record(record)
        if self._queue:
            self._queues_drained.clear()
            self._alert_queued.set()

    @override
    def list_problems(self) -> list[str]:
        return [f"{self._error_message}; queued alerts: {len(self._queue)}"] if self._error_message else []

    async def _send_alerts(self) -> None:
        retry_delay_s = INITIAL_RETRY_DELAY_S
        while True:
            alert = self._queue.get_next_alert()
            if alert is None:
                self._queues_drained.set()
                self._alert_queued.clear()
                await self._alert_queued.wait()
            elif await self._post_alert(alert):
                self._queue.remove_alert(alert)
                retry_delay_s = INITIAL_RETRY_DELAY_S
            else:
                await asyncio.sleep(retry_delay_s)
                retry_delay_s = min(2 * retry_delay_s, MAX_RETRY_DELAY_S)

    async def _post_alert(self, alert: Alert) -> bool:
        """Return True if the alert was delivered or permanently rejected, and False if it should be retried."""
        body = msgspec.json.encode(alert)
        headers = {"Content-Type": "application/json"}
        if secret := self._settings.secret:
            headers["X-Lipgate-Signature"] = f"sha256={hmac.digest(secret.encode(), body, 'sha256').hex()}"
        url = self._settings.url
        try:
            async with self._session.post(url, data=body, headers=headers, allow_redirects=False) as response:
                status = response.status
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            self._record_failure(f"cannot be reached ({type(error).__name__})")
            return False
        self._error_message = ""
        if status < HTTPStatus.MULTIPLE_CHOICES:
            return True
        self._record_failure(f"answered with status {status}")
        if alert.event == "alarm_failure":  # it must outlast a wrong URL or secret, and a proxy's 404 during an outage
            return status in INVALID_BODY_STATUSES
        return status < HTTPStatus.INTERNAL_SERVER_ERROR and status not in RETRYABLE_CLIENT_STATUSES

    def _record_failure(self, cause: str) -> None:
        self._runtime.counters["webhook_failures"] += 1
        hostname = urlsplit(self._settings.url).hostname  # The URL's path may be a secret.
        self._error_message = f"the webhook at {hostname} {cause}"
        if self._log_throttle.should_log("failure"):
            logger.warning("%s", self._error_message)

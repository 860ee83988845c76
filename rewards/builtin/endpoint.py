"""Posting JSON to a server, with retries. The `http` reward posts each sample, and the response is its score."""

import asyncio
import contextlib
import json
import re
import time
from email.utils import parsedate_to_datetime
from typing import Any

import httpx2

from rewards.records import BUSY_STATUSES, OutageError

FIRST_PAUSE_SECONDS = 0.5
LONGEST_PAUSE_SECONDS = 10.0
LONGEST_ASKED_PAUSE_SECONDS = 60.0  # rate limits are commonly counted by the minute
MAX_RESPONSE_BYTES = 2**20
# What is posted has no part in these: a key, a bill, an address, or a server that is busy.
# A completion can provoke any other, such as 400 by its length, 403 from a filter, 500 by a crash or 504 by a stall.
OUTAGE_STATUSES = (401, 402, 404, *BUSY_STATUSES)
NO_CONNECTION = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError)


class EndpointError(Exception):
    """Its message never holds the address or a header, either of which may carry a key."""


class Endpoint:
    def __init__(self, url: str, headers: dict[str, str], request_timeout: float, retries: int) -> None:
        self.url, self.request_timeout, self.retries = httpx2.URL(url), request_timeout, retries
        headers = {"Content-Type": "application/json", **headers}
        timeout = httpx2.Timeout(None, connect=request_timeout / 2)  # to tell a host that is down from a slow reply
        self.client = httpx2.AsyncClient(headers=headers, timeout=timeout, limits=httpx2.Limits(max_connections=None))

    async def __call__(self, **sample: Any) -> Any:
        return await self.post(sample)

    async def post(self, message: dict[str, Any]) -> Any:
        body = json.dumps(message, default=str)
        # The retries of httpx2 cover only failed connections, and neither statuses nor Retry-After.
        for attempt in range(self.retries + 1):
            pause = min(FIRST_PAUSE_SECONDS * 2**attempt, LONGEST_PAUSE_SECONDS)
            try:
                # One deadline for the whole request: the client's own would let a response trickle in for ever.
                async with asyncio.timeout(self.request_timeout):
                    response, content = await self._request(body)
            except (TimeoutError, httpx2.TransportError) as error:
                problem, late = f"no response ({type(error).__name__})", isinstance(error, TimeoutError)
                is_outage = isinstance(error, NO_CONNECTION)
            else:
                if response.is_success:
                    return _parse(content)
                problem, late = f"status {response.status_code}: {content[:200].decode(errors='replace')!r}", False
                is_outage = response.status_code in OUTAGE_STATUSES
                if response.status_code != 429 and response.status_code < 500:
                    break
                if (asked := _asked_pause(response.headers.get("Retry-After", ""))) is not None:
                    pause = min(asked, LONGEST_ASKED_PAUSE_SECONDS)
            if attempt < self.retries:
                await asyncio.sleep(pause)
        kind = OutageError if is_outage else TimeoutError if late else EndpointError
        raise kind(f"after {attempt + 1} requests, {problem}")

    async def _request(self, body: str) -> tuple[httpx2.Response, bytes]:
        content = b""
        async with self.client.stream("POST", self.url, content=body) as response:
            async for chunk in response.aiter_bytes():
                if len(content := content + chunk) > MAX_RESPONSE_BYTES:
                    raise EndpointError(f"the response is over {MAX_RESPONSE_BYTES} bytes")
        return response, content


def _asked_pause(retry_after: str) -> float | None:
    """The header holds either seconds or a date."""
    if re.fullmatch(r"\d+(\.\d+)?", retry_after):
        return float(retry_after)
    with contextlib.suppress(ValueError):
        return max(0.0, parsedate_to_datetime(retry_after).timestamp() - time.time())
    return None


def _parse(content: bytes) -> Any:
    try:
        return json.loads(content)
    except ValueError:
        raise EndpointError(f"the response is not JSON: {content[:200]!r}") from None

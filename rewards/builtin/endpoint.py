"""Posting JSON to a server, with retries. The `http` reward posts each sample, and the response is its score."""

import asyncio
import contextlib
import json
import time
from email.utils import parsedate_to_datetime
from typing import Any

import httpx2
from tenacity import AsyncRetrying, retry_if_exception_type, retry_if_result, stop_after_attempt, wait_exponential

from rewards.records import BUSY_STATUSES, OutageError

BACKOFF = wait_exponential(multiplier=0.5, max=10)
LONGEST_ASKED_PAUSE_SECONDS = 60.0  # rate limits are commonly counted by the minute
MAX_RESPONSE_BYTES = 2**20
# What is posted has no part in these: a key, a bill, an address, or a server that is busy.
# A completion can provoke any other, such as 400 by its length, 403 from a filter, 500 by a crash or 504 by a stall.
OUTAGE_STATUSES = (401, 402, 404, *BUSY_STATUSES)
NO_CONNECTION = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError)
Reply = tuple[httpx2.Response, bytes]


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
        retrying = AsyncRetrying(
            sleep=asyncio.sleep,
            stop=stop_after_attempt(self.retries + 1),
            wait=_pause,
            retry=retry_if_exception_type((TimeoutError, httpx2.TransportError)) | retry_if_result(_may_pass),
            retry_error_callback=lambda state: state.outcome and state.outcome.result(),
        )
        try:
            reply: Reply = await retrying(self._request, json.dumps(message, default=str))
        except (TimeoutError, httpx2.TransportError) as error:
            problem, is_outage = f"no response ({type(error).__name__})", isinstance(error, NO_CONNECTION)
            kind: type[Exception] = TimeoutError if isinstance(error, TimeoutError) else EndpointError
        else:
            response, content = reply
            if response.is_success:
                return _parse(content)
            problem = f"status {response.status_code}: {content[:200].decode(errors='replace')!r}"
            kind, is_outage = EndpointError, response.status_code in OUTAGE_STATUSES
        raise (OutageError if is_outage else kind)(f"after {retrying.statistics['attempt_number']} requests, {problem}")

    async def _request(self, body: str) -> Reply:
        content = b""
        # One deadline for the whole request: the client's own would let a response trickle in for ever.
        async with (
            asyncio.timeout(self.request_timeout),
            self.client.stream("POST", self.url, content=body) as response,
        ):
            async for chunk in response.aiter_bytes():
                if len(content := content + chunk) > MAX_RESPONSE_BYTES:
                    raise EndpointError(f"the response is over {MAX_RESPONSE_BYTES} bytes")
        return response, content


def _may_pass(reply: Reply) -> bool:
    return reply[0].status_code == 429 or reply[0].is_server_error


def _pause(state: Any) -> float:
    """Retry-After holds either seconds or a date."""
    asked = "" if state.outcome.failed else state.outcome.result()[0].headers.get("Retry-After", "")
    with contextlib.suppress(ValueError):
        seconds = float(asked) if asked[:1].isdigit() else parsedate_to_datetime(asked).timestamp() - time.time()
        return min(max(seconds, 0.0), LONGEST_ASKED_PAUSE_SECONDS)
    return BACKOFF(state)


def _parse(content: bytes) -> Any:
    try:
        return json.loads(content)
    except ValueError:
        raise EndpointError(f"the response is not JSON: {content[:200]!r}") from None

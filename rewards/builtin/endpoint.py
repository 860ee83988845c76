"""The `http` reward: posts each sample as JSON, and reads the score from the response."""

import asyncio
import json
from typing import Any

import httpx2

FIRST_PAUSE_SECONDS = 0.5
LONGEST_PAUSE_SECONDS = 10.0
MAX_RESPONSE_BYTES = 2**20


class EndpointError(Exception):
    """Its message never holds the address or a header, either of which may carry a key."""


class Endpoint:
    def __init__(self, url: str, headers: dict[str, str], request_timeout: float, retries: int) -> None:
        self.url, self.request_timeout, self.retries = httpx2.URL(url), request_timeout, retries
        headers = {"Content-Type": "application/json", **headers}
        self.client = httpx2.AsyncClient(headers=headers, timeout=None, limits=httpx2.Limits(max_connections=None))

    async def __call__(self, **sample: Any) -> Any:
        body = json.dumps(sample, default=str)
        # The retries of httpx2 cover only failed connections, and neither statuses nor Retry-After.
        for attempt in range(self.retries + 1):
            pause = FIRST_PAUSE_SECONDS * 2**attempt
            try:
                # One deadline for the whole request: the client's own would let a response trickle in for ever.
                async with asyncio.timeout(self.request_timeout):
                    response, content = await self._post(body)
            except (TimeoutError, httpx2.TransportError) as error:
                late, problem = isinstance(error, TimeoutError), f"no response ({type(error).__name__})"
            else:
                if response.is_success:
                    return _parse(content)
                late, problem = False, f"status {response.status_code}: {content[:200].decode(errors='replace')!r}"
                if response.status_code != 429 and response.status_code < 500:
                    break
                if (asked := response.headers.get("Retry-After", "")).isdecimal():
                    pause = float(asked)
            if attempt < self.retries:
                await asyncio.sleep(min(pause, LONGEST_PAUSE_SECONDS))
        raise (TimeoutError if late else EndpointError)(f"after {attempt + 1} requests, {problem}")

    async def _post(self, body: str) -> tuple[httpx2.Response, bytes]:
        content = b""
        async with self.client.stream("POST", self.url, content=body) as response:
            async for chunk in response.aiter_bytes():
                if len(content := content + chunk) > MAX_RESPONSE_BYTES:
                    raise EndpointError(f"the response is over {MAX_RESPONSE_BYTES} bytes")
        return response, content


def _parse(content: bytes) -> Any:
    try:
        return json.loads(content)
    except ValueError:
        raise EndpointError(f"the response is not JSON: {content[:200]!r}") from None

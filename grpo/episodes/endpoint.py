"""The HTTP server that agents talk to. It runs in a thread of the driver, and hands each call to its episode."""

import asyncio
import contextlib
import os
import secrets
import socket
import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field

from aiohttp import web
from openai.types.chat import ChatCompletion

from grpo.cluster.host import LOOPBACK
from grpo.episodes.chat_api import ChatRequest, RefusalError, as_events, model_list, read_request
from grpo.errors import logger

MAX_BODY_BYTES = 2**24
MAX_WAITING = 1024  # the calls of one episode


@dataclass(eq=False)
class Call:
    request: ChatRequest
    reply: asyncio.Future[ChatCompletion | RefusalError]
    delivered: Future[bool] = field(default_factory=Future)  # whether the agent was still there to be sent the reply

    def answer(self, reply: ChatCompletion | RefusalError) -> None:
        """From any thread."""

        def unless_withdrawn() -> None:
            if not self.reply.done():
                self.reply.set_result(reply)

        with contextlib.suppress(RuntimeError):  # the endpoint has closed
            self.reply.get_loop().call_soon_threadsafe(unless_withdrawn)


class Session:
    """One episode's key, and its calls in the order of their arrival. `bell` is readable while there are any."""

    def __init__(self) -> None:
        self.key, self._calls, self._lock = f"sk-{secrets.token_hex(24)}", deque[Call](), threading.Lock()
        self.bell, self._ring = os.pipe()
        self._is_open = True

    def put(self, call: Call) -> None:
        with self._lock:
            if not self._is_open:
                raise _wrong_key()
            if len(self._calls) >= MAX_WAITING:
                raise RefusalError(f"An episode may have at most {MAX_WAITING:,} calls under way.", "too_many_calls")
            self._calls.append(call)
            os.write(self._ring, b".")

    def take(self) -> Call:
        os.read(self.bell, 1)
        return self._calls.popleft()

    def close(self) -> None:
        with self._lock:
            self._is_open = False
            os.close(self.bell)
            os.close(self._ring)
        for call in self._calls:
            call.answer(_wrong_key())


class Endpoint:
    def __init__(self) -> None:
        self._sessions: dict[str, Session] = {}
        self._noted: set[str] = set()
        listener = socket.create_server((LOOPBACK, 0), backlog=4096)
        self.url = f"http://{LOOPBACK}:{listener.getsockname()[1]}/v1"
        app = web.Application(client_max_size=MAX_BODY_BYTES)
        app.router.add_route("*", "/{path:.*}", self._handle)
        self._loop = asyncio.new_event_loop()
        self._runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=0.1)
        self._thread = threading.Thread(target=self._loop.run_forever, name="endpoint", daemon=True)
        self._thread.start()
        asyncio.run_coroutine_threadsafe(self._start(listener), self._loop).result()

    @contextlib.contextmanager
    def session(self) -> Iterator[Session]:
        with contextlib.closing(Session()) as session:
            self._sessions[session.key] = session
            try:
                yield session
            finally:
                del self._sessions[session.key]

    def note(self, parameter: str, effect: str) -> None:
        """Once in a run for each parameter that is not honoured."""
        if parameter not in self._noted:
            self._noted.add(parameter)
            logger.warning(effect)

    def close(self) -> None:
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _start(self, listener: socket.socket) -> None:
        await self._runner.setup()
        await web.SockSite(self._runner, listener, backlog=4096).start()

    async def _handle(self, request: web.Request) -> web.Response:
        try:
            return await self._route(request)
        except RefusalError as refusal:
            return web.json_response({"error": refusal.error.to_dict()}, status=refusal.status)

    async def _route(self, request: web.Request) -> web.Response:
        if not (session := self._sessions.get(request.headers.get("Authorization", "").partition(" ")[2])):
            raise _wrong_key()
        match request.method, "/".join(filter(None, request.path.split("/"))):
            case "GET", "v1/models":
                return web.json_response(model_list())
            case "GET", path if path.startswith("v1/models/"):
                return web.json_response(model_list()["data"][0])
            case "POST", "v1/chat/completions":
                return await self._complete(request, session)
        offered = "This endpoint has POST /v1/chat/completions and GET /v1/models"
        raise RefusalError(f"{offered}, and no {request.method} {request.path[:200]}.", "unknown_url", status=404)

    async def _complete(self, request: web.Request, session: Session) -> web.Response:
        too_large = RefusalError(
            f"A request may have at most {MAX_BODY_BYTES:,} bytes.", "request_too_large", status=413
        )
        if (request.content_length or 0) > MAX_BODY_BYTES:
            raise too_large
        try:
            call = Call(read_request(await request.read()), self._loop.create_future())
        except web.HTTPRequestEntityTooLarge:
            raise too_large from None
        reply = None
        try:
            session.put(call)
            reply = await call.reply  # which is cancelled if the agent hangs up
        finally:
            call.delivered.set_result(bool(reply and request.transport and not request.transport.is_closing()))
        if isinstance(reply, RefusalError):
            raise reply
        if call.request.stream:
            events = "".join(as_events(reply, call.request.streams_usage))
            return web.Response(text=events, content_type="text/event-stream")
        return web.json_response(text=reply.model_dump_json(exclude_unset=True))


def _wrong_key() -> RefusalError:
    message = "Incorrect API key provided. Each episode has its own, in OPENAI_API_KEY, which ends with it."
    return RefusalError(message, "invalid_api_key", status=401)

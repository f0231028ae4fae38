"""vLLM's `--middleware`, for an aiohttp server: an ASGI class may answer a request or pass it on unchanged."""

from collections.abc import Awaitable, Callable

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from lorasync.sync.receiver import Message, Receive, Send


async def pass_on(_scope: Message, _receive: Receive, _send: Send) -> None:
    """The application to give the class. It sends nothing, which leaves the request to the server's own routes."""


def from_asgi(asgi: Callable[[Message, Receive, Send], Awaitable[None]]) -> Middleware:
    @web.middleware
    async def middleware(request: web.Request, handler: Handler) -> web.StreamResponse:
        sent: list[Message] = []

        async def receive() -> Message:
            body = await request.content.readany()
            return {"type": "http.request", "body": body, "more_body": not request.content.at_eof()}

        async def send(message: Message) -> None:
            sent.append(message)

        scope: Message = {"type": "http", "method": request.method, "path": request.path}
        scope["query_string"] = request.rel_url.raw_query_string.encode()
        scope["headers"] = [(name.lower(), value) for name, value in request.raw_headers]
        await asgi(scope, receive, send)
        if not sent:
            return await handler(request)
        start, *parts = sent
        headers = [(name.decode(), value.decode()) for name, value in start["headers"]]
        return web.Response(status=start["status"], headers=headers, body=b"".join(part["body"] for part in parts))

    return middleware

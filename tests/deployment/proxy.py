"""Forwards TCP: ``python -m tests.deployment.proxy HOST:PORT HOST:PORT``."""

import asyncio
import contextlib
import sys


async def pipe(reader, writer):
    with contextlib.suppress(OSError), contextlib.closing(writer):
        while data := await reader.read(2**16):
            writer.write(data)
            await writer.drain()


async def serve(front, back):
    async def forward(reader, writer):
        with contextlib.suppress(OSError), contextlib.closing(writer):
            far_reader, far_writer = await asyncio.open_connection(*back.split(":"))
            await asyncio.gather(pipe(reader, far_writer), pipe(far_reader, writer))

    await (await asyncio.start_server(forward, *front.split(":"))).serve_forever()


if __name__ == "__main__":
    asyncio.run(serve(*sys.argv[1:]))

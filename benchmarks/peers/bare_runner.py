"""The least a streaming tool loop can do: no validation, no retries, no events. --durable: synced SQLite."""

import itertools

import _harness as h
import aiohttp
import msgspec

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "add_numbers",
            "description": "Add two integers.",
            "parameters": {
                "type": "object",
                "required": ["a", "b"],
                "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}},
            },
        },
    }
]
HEADERS = {"Authorization": f"Bearer {h.KEY}", "Content-Type": "application/json"}
encode, decode = msgspec.json.Encoder().encode, msgspec.json.Decoder().decode


def journal(opts):
    """append(run, seq, message): one committed SQLite WAL row per message, on the loop's thread."""
    if not opts.durable:
        return lambda run, seq, message: None
    import sqlite3

    db = sqlite3.connect(f"{opts.durable}/journal.db", isolation_level=None)
    db.execute("PRAGMA journal_mode=WAL")
    db.execute("PRAGMA synchronous=FULL")
    db.execute("CREATE TABLE events (run INTEGER, seq INTEGER, data BLOB, PRIMARY KEY (run, seq))")

    async def close():
        db.close()

    h.cleanup.append(close)
    return lambda run, seq, message: db.execute(
        "INSERT INTO events VALUES (?,?,?)", (run, seq, encode(message))
    )


def loop(opts, post):
    """`post(body)` yields the response's bytes as they arrive."""
    append, run_ids = journal(opts), itertools.count()

    async def run(prompt):
        run_id, messages = next(run_ids), []

        def add(message):
            append(run_id, len(messages), message)
            messages.append(message)

        add({"role": "user", "content": prompt})
        while True:
            text, calls, rest = "", {}, b""
            async for data in post(
                encode({"model": h.MODEL, "stream": True, "tools": TOOLS, "messages": messages})
            ):
                *lines, rest = (rest + data).split(b"\n")
                for line in lines:
                    if not line.startswith(b"data: {"):
                        continue
                    for choice in decode(line[6:])["choices"]:
                        text += choice["delta"].get("content") or ""
                        for part in choice["delta"].get("tool_calls", ()):
                            call = calls.setdefault(part.pop("index"), part)
                            if call is not part:
                                call["function"]["arguments"] += part["function"]["arguments"]
            if not calls:
                add({"role": "assistant", "content": text})
                return text
            add({"role": "assistant", "tool_calls": list(calls.values())})
            for call in calls.values():
                result = h.add_numbers(**decode(call["function"]["arguments"]))
                add({"role": "tool", "tool_call_id": call["id"], "content": result})

    return run


def build(opts):
    session = aiohttp.ClientSession(headers=HEADERS, connector=aiohttp.TCPConnector(limit=0))
    h.cleanup.append(session.close)

    async def post(body):
        async with session.post(f"{opts.base_url}/chat/completions", data=body) as response:
            response.raise_for_status()
            async for data in response.content.iter_any():
                yield data

    return loop(opts, post)


h.main(build)

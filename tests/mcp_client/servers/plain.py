"""A stdio server of the 2025-06-18 revision on no SDK, so that it starts at once and can misbehave."""

import json
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

FLAGS = sys.argv[1:]
ANYTHING = {"type": "object"}
NAMES = [
    "pid",
    "echo",
    "reply",
    "half",
    "env",
    "grow",
    "spawn",
    "ask",
    "fail",
    "die",
    "freeze",
    "wait",
    "mute",
]
TOOLS = json.loads(os.environ.get("TOOLS", "null")) or [{"name": n, "inputSchema": ANYTHING} for n in NAMES]
writing = threading.Lock()
replies = {}


def write(line):
    with writing:
        sys.stdout.buffer.write(line + b"\n")
        sys.stdout.flush()


def send(**message):
    if "noisy" in FLAGS:
        write(b'INFO about to reply \xff\n\n{"level": "debug"}\n[1, 2]')
    write(json.dumps({"jsonrpc": "2.0", **message}).encode())


def note(event):
    with open("events", "a") as file:
        print(event, file=file)


def wait_for(name):
    while not Path(name).exists():
        time.sleep(0.01)


def ask(method, params):
    key = os.urandom(4).hex()
    replies[key] = queue.Queue()
    send(id=key, method=method, params=params)
    return replies[key].get()


def call(id, name, arguments):
    result = f"{os.environ.get('WHO', '')}{name}"
    if "after" in arguments:
        wait_for(arguments["after"])
    match name:
        case "reply":
            return send(id=id, result=arguments)
        case "fail":
            return send(id=id, error={"code": -32602, "message": "No such order."})
        case "half":
            result = "half an emoji: \ud83d"
        case "pid":
            result = os.getpid()
        case "echo":
            result = arguments
        case "env":
            result = {**os.environ, "cwd": os.getcwd(), "argv": FLAGS}
        case "die":
            print("out of cheese", os.environ.get("API_TOKEN", ""), file=sys.stderr, flush=True)
            os._exit(7)
        case "wait":
            threading.Event().wait()
        case "mute":
            return write(b'progress: 100%%{"jsonrpc": "2.0", "id": %d, "result": {"content": []}}' % id)
        case "ask":
            result = ask(arguments["method"], arguments.get("params", {}))
            note("answered")
        case "grow":
            TOOLS.append({"name": "grown", "inputSchema": ANYTHING})
            send(method="notifications/tools/list_changed")
        case "spawn":
            stubborn = ["sh", "-c", "trap '' TERM; exec sleep 600"]
            leaves = (False, True) if sys.platform == "linux" else (False,)
            result = [os.getpid(), *(subprocess.Popen(stubborn, start_new_session=own).pid for own in leaves)]
    said = result if isinstance(result, str) else json.dumps(result)
    return send(id=id, result={"content": [{"type": "text", "text": said}]})


def handle(message):
    id, params = message.get("id"), message.get("params", {})
    match message.get("method"):
        case None:
            replies[id].put(message.get("result", message.get("error")))
        case "initialize":
            info = {"name": "plain", "version": "1"}
            offers = {"tools": {"listChanged": True}, "resources": {}}
            send(id=id, result={"protocolVersion": "2025-06-18", "capabilities": offers, "serverInfo": info})
        case "tools/list":
            at = int(params.get("cursor", 0))
            more = {"nextCursor": str(at + 5)} if at + 5 < len(TOOLS) else {}
            send(id=id, result={"tools": TOOLS[at : at + 5], **more})
        case "tools/call":
            note(params["name"])
            if params["name"] == "freeze":
                threading.Event().wait()
            threading.Thread(target=call, args=(id, params["name"], params["arguments"]), daemon=True).start()
        case "notifications/cancelled":
            note("cancelled")
        case "server/discover" if "deaf" in FLAGS:
            pass
        case _ if id is not None:
            send(id=id, error={"code": -32601, "message": "Method not found"})


if "meet" in FLAGS:  # starts only once its twin has
    Path(FLAGS[1]).touch()
    wait_for(FLAGS[2])
if "stubborn" in FLAGS:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
for line in sys.stdin:
    handle(json.loads(line))
if "stubborn" in FLAGS:
    threading.Event().wait()

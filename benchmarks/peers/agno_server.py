"""Agno's server, AgentOS, for throughput.py. It prints its port.

python agno_server.py BASE_URL DATABASE CHECKPOINT
"""

import socket
import sys

import _harness as h
import uvicorn
from agno.agent import Agent
from agno.db.sqlite import SqliteDb
from agno.models.openai import OpenAIChat
from agno.os import AgentOS

base_url, database, checkpoint = sys.argv[1:]
model = OpenAIChat(id=h.MODEL, base_url=base_url, api_key=h.KEY)
agent = Agent(id="a", model=model, tools=[h.add_numbers], telemetry=False)
server = AgentOS(agents=[agent], db=SqliteDb(db_file=database), checkpoint=checkpoint, telemetry=False)
app = server.get_app()

with socket.socket(proto=socket.IPPROTO_TCP) as listener:  # asyncio sets TCP_NODELAY only if this is named
    listener.bind(("127.0.0.1", 0))
    listener.listen()
    print(listener.getsockname()[1], flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])

"""HTTP/1.1 to models. llhttp parses, asyncio brings sockets and TLS, and this joins the two.

A turn is one POST whose body is read as it comes. A general client's cookies, redirects, payload types and
tracing would cost a fifth of a turn's CPU, and half of the time that a process takes to start.
"""

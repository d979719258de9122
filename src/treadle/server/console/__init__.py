"""The console: pages that are rendered on the server, and a little script that keeps them fresh."""

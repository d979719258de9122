"""The service over HTTP (webhooks, the API and the console), and the protocols of other tools."""

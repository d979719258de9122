"""The runtime: `Agent`, and the one driver that performs what the core decides. Start with `driver.py`."""

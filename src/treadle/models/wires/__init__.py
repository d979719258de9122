"""The wire protocols, with no I/O: for each, a module that encodes requests and one that reads replies."""

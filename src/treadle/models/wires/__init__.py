"""The wire protocols, with no I/O. Each encodes a request and reads its reply."""

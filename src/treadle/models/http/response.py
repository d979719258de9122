"""A response, from bytes split anywhere. No I/O."""

from httptools import HttpParserError, HttpParserUpgrade, HttpResponseParser

MAX_HEAD = 2**20  # bytes before the body


class NotHttp(OSError):
    """What came was no response at all."""


class Response:
    def __init__(self) -> None:
        self.status = 0  # until the head is whole
        self.headers: dict[str, str] = {}  # by their names in lower case
        self.pieces: list[bytes] = []  # of the body, until they are taken
        self.complete = False
        self.reusable = False  # the connection can carry another request
        self._head = 0
        self.on_body = self.pieces.append  # the parser's callback for each chunk, which so runs no Python
        self._parser = HttpResponseParser(self)
        # These guard servers against smuggled requests. Scripts that pose as a model break them.
        self._parser.set_dangerous_leniencies(
            lenient_headers=True, lenient_optional_cr_before_lf=True, lenient_spaces_after_chunk_size=True
        )

    def feed(self, data: bytes) -> None:
        """Raises `OSError`. Whatever follows a complete response only spoils the connection."""
        try:
            self._parser.feed_data(data)
        except (HttpParserError, HttpParserUpgrade) as error:
            self.reusable = False
            if not self.complete:
                raise (ConnectionError if self.status else NotHttp)(str(error)) from None
        if self.complete:
            del self._parser  # it refers back to this, and a cycle would wait for the collector
        elif not self.status:
            self._head += len(data)
            if self._head > MAX_HEAD:
                raise NotHttp("the head has no end")

    def end(self) -> None:
        """The server closed the connection, which is how a body of no stated length ends."""
        framed = "content-length" in self.headers or "transfer-encoding" in self.headers
        self.complete = self.complete or (self.status > 0 and not framed)

    # The parser's other callbacks

    def on_message_begin(self) -> None:
        self.reusable = False

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:
            self.headers[name.decode("latin-1").lower()] = value.decode("latin-1").strip()

    def on_headers_complete(self) -> None:
        if self.status:
            raise ValueError("a second response")
        if (status := self._parser.get_status_code()) >= 200:
            self.status = status
        else:  # an interim response, which the real one follows
            self.headers.clear()

    def on_message_complete(self) -> None:
        if self.status:
            self.complete, self.reusable = True, self._parser.should_keep_alive()

"""An OTLP receiver on loopback, over HTTP and gRPC, that decodes the official protobuf messages."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)


@dataclass
class Span:
    name: str
    trace: str
    id: str
    parent: str
    attributes: dict
    resource: dict
    failed: bool


def _value(value):
    kind = value.WhichOneof("value")
    return [*map(_value, value.array_value.values)] if kind == "array_value" else getattr(value, kind)


def _table(pairs):
    return {pair.key: _value(pair.value) for pair in pairs}


class Receiver:
    def __init__(self):
        self.spans, self.headers, self.raw = [], {}, b""
        self._grpc = None

    def named(self, name):
        return [span for span in self.spans if span.name == name]

    def parent(self, span):
        return next(each for each in self.spans if each.id == span.parent)

    def take(self, request):
        self.raw += request.SerializeToString()
        for group in request.resource_spans:
            for span in (span for scope in group.scope_spans for span in scope.spans):
                ids = span.trace_id.hex(), span.span_id.hex(), span.parent_span_id.hex()
                tables = _table(span.attributes), _table(group.resource.attributes)
                self.spans.append(Span(span.name, *ids, *tables, span.status.code == 2))
        return ExportTraceServiceResponse()

    def grpc_url(self):
        import grpc
        from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service

        servicer = service.TraceServiceServicer()
        servicer.Export = lambda request, context: self.take(request)
        self._grpc = grpc.server(ThreadPoolExecutor(1))
        service.add_TraceServiceServicer_to_server(servicer, self._grpc)
        port = self._grpc.add_insecure_port("127.0.0.1:0")
        self._grpc.start()
        return f"http://127.0.0.1:{port}"

    def __enter__(self):
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["content-length"]))
                if self.path == "/v1/traces":
                    receiver.headers = {name.lower(): value for name, value in self.headers.items()}
                    receiver.take(ExportTraceServiceRequest.FromString(body))
                self.send_response(200 if self.path == "/v1/traces" else 404)
                self.send_header("content-length", "0")
                self.end_headers()

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        self.env = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{self._server.server_port}"}
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
        if self._grpc is not None:
            self._grpc.stop(0).wait()

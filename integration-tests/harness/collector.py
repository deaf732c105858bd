"""A local OpenTelemetry collector, which takes OTLP over gRPC and keeps the spans."""

import contextlib
import datetime
import ipaddress
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import grpc
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc
from opentelemetry.proto.trace.v1.trace_pb2 import Status

from harness.server import wait_until


@dataclass
class Span:
    service: str
    name: str
    trace: str
    id: str
    parent: str
    start: int
    end: int
    has_failed: bool
    # Its own, and those of its process.
    attributes: dict


def _values(attributes):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in attributes}


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.port = None
        self.spans = []
        self.headers = []
        self.all_text = ""
        self.refuses = False
        # Clear it to leave exports unanswered.
        self.may_answer = threading.Event()
        self.may_answer.set()

    def Export(self, request, context):
        self.may_answer.wait()
        if self.refuses:
            context.abort(grpc.StatusCode.PERMISSION_DENIED, "not now")
        self.headers.append(dict(context.invocation_metadata()))
        self.all_text += str(request)
        for process in request.resource_spans:
            shared = _values(process.resource.attributes)
            for span in (span for scope in process.scope_spans for span in scope.spans):
                ids = span.trace_id.hex(), span.span_id.hex(), span.parent_span_id.hex()
                times = span.start_time_unix_nano, span.end_time_unix_nano
                has_failed = span.status.code == Status.STATUS_CODE_ERROR
                attributes = shared | _values(span.attributes)
                self.spans.append(
                    Span(shared["service.name"], span.name, *ids, *times, has_failed, attributes)
                )
        return trace_service_pb2.ExportTraceServiceResponse()

    def wait_for(self, trace, count):
        def arrived():
            spans = [span for span in self.spans if span.trace == trace]
            return len(spans) >= count and spans

        return wait_until(arrived, f"{count} spans")


def _certificates(authority_file):
    """Writes an authority's certificate, and returns a key and a certificate that it signed."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    authority, day = x509.Name.from_rfc4514_string("CN=authority"), datetime.timedelta(days=1)

    def signed(subject, extension):
        builder = x509.CertificateBuilder(
            authority, subject, key.public_key(), x509.random_serial_number(), now - day, now + day
        )
        certificate = builder.add_extension(extension, critical=False).sign(key, hashes.SHA256())
        return certificate.public_bytes(serialization.Encoding.PEM)

    authority_file.write_bytes(signed(authority, x509.BasicConstraints(ca=True, path_length=None)))
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    pem = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return pem, signed(x509.Name.from_rfc4514_string("CN=collector"), address)


@contextlib.contextmanager
def collector(port=0, authority_file=None):
    """With an `authority_file` it speaks TLS, and clients must trust what it writes there."""
    receiver, server = Collector(), grpc.server(ThreadPoolExecutor(8))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(receiver, server)
    if authority_file:
        credentials = grpc.ssl_server_credentials([_certificates(authority_file)])
        receiver.port = server.add_secure_port(f"127.0.0.1:{port}", credentials)
    else:
        receiver.port = server.add_insecure_port(f"127.0.0.1:{port}")
    server.start()
    try:
        yield receiver
    finally:
        receiver.may_answer.set()
        server.stop(None).wait()

"""TLS over memory buffers. The certificate is self-signed; the handshake authenticates it by channel binding."""

import datetime
import ssl
import tempfile
from functools import cache

lazy from cryptography import x509
lazy from cryptography.hazmat.primitives import hashes
lazy from cryptography.hazmat.primitives.asymmetric import ec
lazy from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from scaler.errors import ProtocolError

_MAX_RECORD_BYTES = 2**14


class TlsSession:
    """The client or server side of a TLS session. It is not thread-safe."""

    def __init__(self, *, is_server: bool) -> None:
        context, self._own_certificate = _get_server_context() if is_server else (_get_client_context(), b"")
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._ssl_object = context.wrap_bio(self._incoming, self._outgoing, server_side=is_server)
        self._has_failed = False
        self.is_established = False

    @property
    def certificate(self) -> bytes:
        """The server's certificate in DER encoding."""
        return self._own_certificate or self._ssl_object.getpeercert(binary_form=True) or b""

    def encrypt(self, data: bytes | bytearray = b"") -> bytes:
        """Encrypt `data` and return the bytes to send, including pending handshake records and alerts."""
        if data and not self._has_failed:
            self._ssl_object.write(data)
        return self._outgoing.read()

    def decrypt(self, data: bytes) -> bytes:
        """Return the plaintext of the records that `data` completes. Raise ProtocolError on a TLS error."""
        self._incoming.write(data)
        records: list[bytes] = []
        try:
            if not self.is_established:
                self._ssl_object.do_handshake()
                self.is_established = True
            while self._incoming.pending:
                record = self._ssl_object.read(_MAX_RECORD_BYTES)
                if not record:  # close_notify: further input would be buffered without bound
                    raise ssl.SSLError(0, "the peer closed the TLS session")
                if not (records or self._incoming.pending):
                    return record
                records.append(record)
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLError as error:
            self._has_failed = True
            raise ProtocolError(f"the TLS session failed: {error}") from None
        return b"".join(records)


@cache
def _get_client_context() -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    return context


@cache
def _get_server_context() -> tuple[ssl.SSLContext, bytes]:
    """Return the server context and its DER certificate. The key pair is generated once per process."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=scaler")
    validity_period = datetime.datetime(2000, 1, 1), datetime.datetime(9999, 12, 31)
    builder = x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), *validity_period)
    certificate = builder.sign(key, hashes.SHA256())
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.num_tickets = 0
    with tempfile.NamedTemporaryFile(buffering=0) as file:  # the ssl module reads keys from files only
        file.write(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
        file.write(certificate.public_bytes(Encoding.PEM))
        context.load_cert_chain(file.name)
    return context, certificate.public_bytes(Encoding.DER)

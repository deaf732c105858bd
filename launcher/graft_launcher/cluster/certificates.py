"""The keys for mutual TLS, which every node derives from --node-secret and keeps in memory."""

from dataclasses import dataclass
from datetime import datetime

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.scrypt import Scrypt
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

# Every node has this name, so that host names and addresses do not matter.
NODE_NAME = "node.graft.invalid"
AUTHORITY_NAME = "Graft"
# So that the nodes' clocks do not matter.
VALID_FROM, VALID_UNTIL = datetime(1950, 1, 1), datetime(9999, 12, 31)


@dataclass(frozen=True, repr=False)
class Identity:
    """In PEM format."""

    authority: bytes
    key: bytes
    certificate: bytes


def derive_identity(secret: str) -> Identity:
    # Slow on purpose: any caller sees the public key, and can test candidate secrets against it offline.
    kdf = Scrypt(salt=b"graft node secret 1", length=31, n=2**17, r=8, p=1)
    seed = kdf.derive(secret.encode(errors="surrogateescape"))
    # 31 bytes are always below the curve's order. gRPC's TLS does not accept Ed25519.
    key = ec.derive_private_key(int.from_bytes(seed) + 1, ec.SECP256R1())

    def certificate(subject: str, extension: x509.ExtensionType) -> bytes:
        issuer, name = (x509.Name.from_rfc4514_string(f"CN={each}") for each in (AUTHORITY_NAME, subject))
        serial = x509.random_serial_number()
        builder = x509.CertificateBuilder(issuer, name, key.public_key(), serial, VALID_FROM, VALID_UNTIL)
        return builder.add_extension(extension, critical=True).sign(key, SHA256()).public_bytes(Encoding.PEM)

    return Identity(
        authority=certificate(AUTHORITY_NAME, x509.BasicConstraints(ca=True, path_length=0)),
        key=key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()),
        certificate=certificate(NODE_NAME, x509.SubjectAlternativeName([x509.DNSName(NODE_NAME)])),
    )

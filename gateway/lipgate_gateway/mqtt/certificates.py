"""A certificate authority for one site, so that TLS on the LAN needs no set-up. Key files carry its certificate."""

import ipaddress
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from lipgate_errors import InputError, ResourceError
from lipgate_gateway.folder import Folder
from lipgate_link.file_utils import write_file_atomically

_CA_NAME = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "lipgate site authority")])
_SERVER_NAME = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "lipgate gateway")])
_LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")
# Certificates are valid at any date, since the devices boot without a real-time clock.
_NOT_VALID_BEFORE = datetime(1969, 1, 1, tzinfo=UTC)
_NOT_VALID_AFTER = datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC)
_CA_KEY_USAGE = x509.KeyUsage(
    digital_signature=False,
    content_commitment=False,
    key_encipherment=False,
    data_encipherment=False,
    key_agreement=False,
    key_cert_sign=True,
    crl_sign=True,
    encipher_only=False,
    decipher_only=False,
)


def ensure_certificates(directory: Folder, hosts: Iterable[str]) -> None:
    """Create the authority if there is none, and a server certificate unless the current one names exactly `hosts`."""
    alternative_names = x509.SubjectAlternativeName(map(_build_general_name, sorted({*_LOOPBACK_HOSTS, *hosts})))
    has_server_certificate = directory.server_certificate_path.exists()
    if not directory.ca_certificate_path.exists():
        if has_server_certificate:
            raise ResourceError(
                f"{directory.ca_certificate_path} is missing, and devices trust no other; "
                "`lipgate gateway restore` a backup"
            )
        _create_authority(directory)
    if not has_server_certificate or not _has_extension(directory.server_certificate_path, alternative_names):
        _issue_server_certificate(directory, alternative_names)


def _create_authority(directory: Folder) -> None:
    ca_key = ec.generate_private_key(ec.SECP256R1())
    certificate = (
        _create_builder(_CA_NAME, ca_key, ca_key)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(_CA_KEY_USAGE, critical=True)
        .sign(ca_key, hashes.SHA256())
    )
    _write_key_pair(directory.ca_certificate_path, certificate, directory.ca_key_path, ca_key)


def _issue_server_certificate(directory: Folder, alternative_names: x509.SubjectAlternativeName) -> None:
    try:
        ca_key = serialization.load_pem_private_key(directory.ca_key_path.read_bytes(), None)
    except ValueError, TypeError:  # not PEM, or encrypted
        ca_key = None
    if not isinstance(ca_key, ec.EllipticCurvePrivateKey):
        raise InputError(f"{directory.ca_key_path} is damaged; remove it, and `lipgate gateway restore` a backup")
    server_key = ec.generate_private_key(ec.SECP256R1())
    certificate = (
        _create_builder(_SERVER_NAME, server_key, ca_key)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .add_extension(alternative_names, critical=False)
        .sign(ca_key, hashes.SHA256())
    )
    _write_key_pair(directory.server_certificate_path, certificate, directory.server_key_path, server_key)


def _has_extension(certificate_path: Path, expected: x509.ExtensionType) -> bool:
    try:
        certificate = x509.load_pem_x509_certificate(certificate_path.read_bytes())
        return any(extension.value == expected for extension in certificate.extensions)
    except ValueError:
        raise InputError(f"{certificate_path} is damaged; remove it, and a new one is issued") from None


def _build_general_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        if not host.isascii():
            raise InputError(f"the host name {host!r} must be ASCII for a certificate; give its xn-- form") from None
        return x509.DNSName(host)


def _create_builder(
    subject: x509.Name, subject_key: ec.EllipticCurvePrivateKey, ca_key: ec.EllipticCurvePrivateKey
) -> x509.CertificateBuilder:
    return (
        x509.CertificateBuilder(_CA_NAME, subject, subject_key.public_key(), x509.random_serial_number())
        .not_valid_before(_NOT_VALID_BEFORE)
        .not_valid_after(_NOT_VALID_AFTER)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(subject_key.public_key()), critical=False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(ca_key.public_key()), critical=False)
    )


def _write_key_pair(
    certificate_path: Path, certificate: x509.Certificate, key_path: Path, key: ec.EllipticCurvePrivateKey
) -> None:
    pem = serialization.Encoding.PEM
    key_bytes = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    write_file_atomically(key_path, key_bytes)
    write_file_atomically(certificate_path, certificate.public_bytes(pem), mode=0o644)

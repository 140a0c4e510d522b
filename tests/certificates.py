"""Certificates for mutual TLS on loopback."""

import shutil
import subprocess

import pytest


def self_signed(folder, name):
    """Returns the certificate's file and its key's. The certificate is its own authority."""
    if not shutil.which("openssl"):
        pytest.skip("needs the openssl command")
    cert, key = folder / f"{name}.pem", folder / f"{name}.key"
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 "
        f"-subj /CN={name} -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run(
        [*command.split(), "-out", cert, "-keyout", key], capture_output=True, check=True
    )
    return str(cert), str(key)


def mutual_tls(folder):
    """A server's and a client's certificate, key and authority, by which each trusts the other."""
    server, client = self_signed(folder, "server"), self_signed(folder, "client")
    return (*server, client[0]), (*client, server[0])

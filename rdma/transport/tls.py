"""TLS contexts: making them from PEM files, and checking those that a caller made."""

import os
import ssl

File = str | os.PathLike[str] | None


def server_context(cert: File, key: File, ca: File) -> ssl.SSLContext | None:
    """Admits only clients whose certificates `ca` signed. With no files, there is no TLS."""
    if not (cert or key or ca):
        return None
    if not (cert and ca):
        raise ValueError("mutual TLS needs both --tls-cert and --tls-ca")
    context = _context(ssl.Purpose.CLIENT_AUTH, cert, key, ca)
    context.verify_mode = ssl.CERT_REQUIRED
    return context


def client_context(cert: File, key: File, ca: File) -> ssl.SSLContext | None:
    """Trusts servers that `ca` signed, or else the system's authorities. No files mean no TLS."""
    if not (cert or key or ca):
        return None
    if key and not cert:
        raise ValueError(f"the TLS key {key} was given without its certificate")
    return _context(ssl.Purpose.SERVER_AUTH, cert, key, ca)


def check_tls(tls: ssl.SSLContext | None, *, server: bool) -> None:
    """A context made for the other end would fail only later, at every connection."""
    if not tls:
        return
    if not isinstance(tls, ssl.SSLContext):
        raise ValueError(f"tls is an ssl.SSLContext or None, not {tls!r}")
    if server and (tls.protocol == ssl.PROTOCOL_TLS_CLIENT or tls.check_hostname):
        raise ValueError(
            "tls is a client's context: make a server's with "
            "ssl.create_default_context(ssl.Purpose.CLIENT_AUTH) and load_cert_chain"
        )
    if not server and tls.protocol == ssl.PROTOCOL_TLS_SERVER:
        raise ValueError(
            "tls is a server's context: make a client's with ssl.create_default_context(cafile=...)"
        )


def _context(purpose: ssl.Purpose, cert: File, key: File, ca: File) -> ssl.SSLContext:
    cert, key, ca = (os.path.expanduser(file) if file else None for file in (cert, key, ca))
    try:
        context = ssl.create_default_context(purpose, cafile=ca)
        if cert:
            context.load_cert_chain(cert, key)
    except OSError as error:  # ssl does not say which file it means.
        files = ", ".join(filter(None, (cert, key, ca)))
        raise ValueError(f"cannot load the TLS files {files}: {error}") from None
    return context

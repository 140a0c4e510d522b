"""The errors that clients and servers raise."""


class PeerError(Exception):
    """The base of every refusal, timeout and protocol error."""


class LinkLost(PeerError):
    """The connection broke or went silent. Reconnecting may fix it."""


class HungUp(LinkLost):
    """The peer closed or reset the connection."""


class Refused(LinkLost):
    """The server refused this client and gave a reason. A replica, or a later try, may work."""


class NotServed(PeerError, ValueError):
    """The caller named a record or tensor that the server's manifest lacks."""


class Mismatch(PeerError, ValueError):
    """The servers that the caller listed do not make up one store or model."""


class NoVerbs(PeerError):
    """One of the two hosts cannot use verbs. TCP may still work."""

"""What a peer can do wrong."""


class PeerError(Exception):
    """The base of every refusal, time-out and protocol fault."""


class LinkLost(PeerError):
    """The connection broke or went silent. Connecting again may mend it."""


class HungUp(LinkLost):
    """The peer closed or reset the connection."""


class Refused(LinkLost):
    """The server said why it turns this client away. It may admit it later, or a replica now."""


class NotServed(PeerError, ValueError):
    """The caller named a record or tensor that the server's manifest lacks."""


class Mismatch(PeerError, ValueError):
    """The servers that the caller listed do not make up one store or model."""


class NoVerbs(PeerError):
    """One of the two hosts cannot use verbs. TCP may still work."""

"""The TLS options of the commands that dial a server."""

from pathlib import Path
from typing import Annotated

from typer import Option

ClientCert = Annotated[Path | None, Option(help="This client's certificate, for mutual TLS.")]
ClientKey = Annotated[Path | None, Option(help="Its key, unless the certificate file has it.")]
ServerCa = Annotated[Path | None, Option(help="The authority that signs servers' certificates.")]

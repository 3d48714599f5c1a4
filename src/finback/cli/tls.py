"""The flags of `serve` that turn on TLS, under uvicorn's names."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

from finback.core.errors import OptionError
from finback.core.user_input import expand_home, path_name

if TYPE_CHECKING:
    import ssl


def add_tls_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("TLS")
    group.add_argument(
        "--ssl-certfile", type=path_name, metavar="FILE", help="serve HTTPS with this PEM chain"
    )
    group.add_argument(
        "--ssl-keyfile", type=path_name, metavar="FILE", help="its private key, if that is apart"
    )
    group.add_argument("--ssl-keyfile-password", metavar="TEXT", help="if the key is encrypted")


def tls_context(args: argparse.Namespace) -> ssl.SSLContext | None:
    """Load the certificate, if the flags name one."""
    import ssl

    if args.ssl_certfile is None:
        if args.ssl_keyfile is not None or args.ssl_keyfile_password is not None:
            raise OptionError("--ssl-keyfile and its password need --ssl-certfile.")
        return None
    chain = _readable("--ssl-certfile", args.ssl_certfile)
    key = _readable("--ssl-keyfile", args.ssl_keyfile) if args.ssl_keyfile else None
    encrypted = False

    def password() -> str:
        nonlocal encrypted
        encrypted = True
        return args.ssl_keyfile_password or ""  # OpenSSL would ask on the terminal

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(chain, key, password)
    except ssl.SSLError as error:
        if error.reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            cause = "--ssl-keyfile is not the key of --ssl-certfile"
        elif encrypted:
            cause = "the key is encrypted, and --ssl-keyfile-password is missing or wrong"
        else:
            cause = (
                "--ssl-certfile must hold a certificate in PEM, and either it or --ssl-keyfile "
                f"the private key ({error.reason or 'no such PEM block'})"
            )
        raise OptionError(f"Cannot serve TLS: {cause}.") from None
    return context


def _readable(flag: str, name: str) -> str:
    """Return a file's path. OpenSSL's own error would not say which file it cannot read."""
    path = expand_home(name)
    try:
        path.open("rb").close()
    except OSError as error:
        raise OptionError(f"Cannot read {flag} {name}: {error.strerror}.") from None
    return str(path)

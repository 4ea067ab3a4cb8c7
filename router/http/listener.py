"""The listening socket and its TLS, which are set up first so that a mistake shows at once."""

import errno
import resource
import socket
import ssl
from ipaddress import ip_address
from pathlib import Path

from router.settings import RouterSettings
from stage.api import SetupError

_BACKLOG = 4096


class Listener:
    def __init__(self, settings: RouterSettings, inherited: int | None = None) -> None:
        """Listen, or take over the supervisor's socket from an `inherited` file descriptor."""
        # Every waiting request holds a connection, and the usual soft limit is 1,024.
        _, max_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))
        self.tls = _load_tls(settings.ssl_certfile, settings.ssl_keyfile)
        host = settings.host
        self.socket = socket.socket(fileno=inherited) if inherited else _listen(host, settings.port)
        self.socket.setblocking(False)
        # The kernel ends a connection whose client has vanished, or has stopped reading.
        milliseconds = round(settings.send_timeout_s * 1000)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
        address, port, *_ = self.socket.getsockname()
        self.port: int = port
        self.is_local = ip_address(address).is_loopback
        scheme = "https" if self.tls else "http"
        self.url = f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"

    def close(self) -> None:
        self.socket.close()


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except (OSError, TypeError) as error:  # TypeError means that the name cannot be encoded
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            problem = f"port {port} on {host} is already in use; free it or pass another --port"
        else:
            problem = f"cannot listen on {host}, port {port}: {error}; check --host and --port"
        raise SetupError(problem) from None


def _load_tls(certfile: str | None, keyfile: str | None) -> ssl.SSLContext | None:
    if not certfile:
        if keyfile:
            raise SetupError("--ssl-keyfile needs --ssl-certfile; give both")
        return None
    certificate, key = Path(certfile).expanduser(), Path(keyfile or certfile).expanduser()
    for flag, path in (("--ssl-certfile", certificate), ("--ssl-keyfile", key)):
        try:
            path.open().close()
        except OSError as error:
            raise SetupError(f"cannot read {path} ({error.strerror}); check {flag}") from None

    def refuse_password() -> str:
        raise SetupError(f"the key in {key} is encrypted; give --ssl-keyfile one with no password")

    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(certificate, key, refuse_password)
    except ssl.SSLError:
        raise SetupError(
            f"{certificate} and {key} are not a certificate and its private key in PEM form; "
            "check --ssl-certfile and --ssl-keyfile"
        ) from None
    return context

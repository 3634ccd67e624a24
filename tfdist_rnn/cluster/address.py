"""`host:port`, as a cluster spec gives it."""

import ipaddress
import re
import socket
from typing import NamedTuple

from tfdist_rnn.errors import InputError

_FORM = re.compile(r"(?:grpc://)?(?:\[(?P<ipv6>[0-9A-Fa-f:.]+)\]|(?P<name>\w[\w.-]{0,252})):(?P<port>[^:]*)", re.ASCII)


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        ip = _ip(self.host)
        return self.host.rstrip(".").lower() == "localhost" if ip is None else ip.is_loopback or ip.is_unspecified

    @property
    def machine(self) -> str:
        """The same for every spelling of one host that we can tell without a name server."""
        return "localhost" if self.is_loopback else str(_ip(self.host) or self.host.rstrip(".").lower())

    @property
    def is_this_machine(self) -> bool:
        ip, own_name = _ip(self.host), socket.gethostname().lower()
        if self.is_loopback or ip is None:
            return self.machine in ("localhost", own_name, own_name.partition(".")[0]) or self.machine.startswith(
                f"{own_name}."
            )
        try:
            with socket.socket(socket.AF_INET6 if ip.version == 6 else socket.AF_INET) as trial:
                trial.bind((self.host, 0))
        except OSError:
            return False
        return True


def parse_address(text: object, where: str) -> Address:
    match = _FORM.fullmatch(text.strip()) if isinstance(text, str) else None
    if match is None:
        raise InputError(f'{where} is {text!r}, which is not one "host:port" address such as "node1:2222".')
    if not re.fullmatch(r"[0-9]{1,5}", match["port"]) or int(match["port"]) > 65535:
        raise InputError(f"{where} is {text!r}, whose port is not a number from 1 to 65535.")
    return Address(match["ipv6"] or match["name"], int(match["port"]))


def _ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None

"""How this machine reaches an address: through which proxy, and trusting which certificates.

httpx would read the proxy variables by itself, but it sets up all of them at once. One that it
cannot parse would then stop every request, even one to loopback.
"""

import functools
import ipaddress
import os
import ssl
import urllib.request
from typing import Any
from urllib.parse import urlsplit

import certifi
import httpx
import truststore

from addenda._util.log import ignoring
from addenda.errors import ConfigError


def proxy_for(address: str, otherwise: str | None = None) -> str | None:
    """The proxy for a URL. `otherwise` serves if the environment names none."""
    url, proxies = urlsplit(address), urllib.request.getproxies()
    host = url.hostname or ""
    if _is_within(host, ["127.0.0.0/8", "::1", *proxies.get("no", "").split(",")]):
        return None
    if host == "localhost" or urllib.request.proxy_bypass(url.netloc.rpartition("@")[2]):
        return None
    proxy = proxies.get(url.scheme) or proxies.get("all") or otherwise
    return proxy and (proxy if "://" in proxy else f"http://{proxy}").replace("socks:", "socks5:")


def client_options(proxy: str | None) -> dict[str, Any]:
    """The keywords of an httpx client that goes through `proxy`, or directly if that is None."""
    try:
        return {"verify": tls(), "proxy": proxy and httpx.Proxy(proxy), "trust_env": False}
    except OSError as error:
        raise ConfigError(f"SSL_CERT_FILE or SSL_CERT_DIR cannot be used: {error}") from None
    except (ValueError, httpx.InvalidURL):  # its message is left out, since it may hold a password
        raise ConfigError(
            "the proxy in HTTPS_PROXY, HTTP_PROXY or ALL_PROXY must be an http://, https:// or "
            "socks5:// address"
        ) from None


@functools.cache
def tls() -> ssl.SSLContext:
    """The shared TLS context.

    It trusts what SSL_CERT_FILE or SSL_CERT_DIR names, or else the system's store and Mozilla's
    list.
    """
    if os.environ.get("SSL_CERT_FILE") or os.environ.get("SSL_CERT_DIR"):
        return httpx.create_ssl_context()
    context = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(certifi.where())  # a bare container has no store
    return context


def _is_within(host: str, ranges: list[str]) -> bool:
    for text in ranges:
        with ignoring(ValueError):
            network = ipaddress.ip_network(text.strip().replace("[", "").replace("]", ""), False)
            if ipaddress.ip_address(host) in network:
                return True
    return False

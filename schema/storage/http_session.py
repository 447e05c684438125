"""How aiohttp is to behave: it sends an address as it was given, and through the environment's proxy."""

import string
import urllib.request
from typing import Any
from urllib.parse import quote

import aiohttp
from yarl import URL

from epireel.schema.storage.retries import CONNECT_TIMEOUT_S, READ_TIMEOUT_S


class _Request(aiohttp.ClientRequest):
    def __init__(self, method: str, url: URL, **options: Any) -> None:
        # Only what cannot be sent is quoted, such as a space. Any other change would break a signature.
        url = URL(quote(str(url), safe=string.punctuation, errors="surrogateescape"), encoded=True)
        options["proxy"] = _proxy_for(url)
        super().__init__(method, url, **options)


def _proxy_for(url: URL) -> URL | None:
    """aiohttp's `trust_env` would also send the passwords of ~/.netrc, and fail where there is a token as well."""
    proxy = urllib.request.getproxies_environment().get(url.scheme)
    if not proxy or urllib.request.proxy_bypass(f"{url.host}:{url.port}"):
        return None
    return URL(proxy if "://" in proxy else f"http://{proxy}")


SESSION_OPTIONS = {
    "request_class": _Request,
    "requote_redirect_url": False,
    "timeout": aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT_S, sock_read=READ_TIMEOUT_S),
}

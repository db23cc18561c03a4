"""The HTTP client under the `openai` one. It sends through aiohttp, at a third of the usual cost."""

import ssl
from collections.abc import Mapping
from typing import Any

import aiohttp
import httpx2
from httpx2._utils import URLPattern, get_environment_proxies

from batchgen.errors import JobError

CONNECT_SECONDS = 4.0
_KEEP_ALIVE_SECONDS = 4.0  # vLLM and llama.cpp close an idle connection after 5


class Transport(httpx2.AsyncClient):
    """A request has just these headers, and none of those that `openai` takes from OPENAI_ORG_ID and other
    variables. No cookie is kept, and no redirect is followed. It is made and used on one event loop.
    """

    def __init__(self, url: str, headers: Mapping[str, str], timeout: float, tls: ssl.SSLContext) -> None:
        super().__init__(transport=httpx2.AsyncBaseTransport(), trust_env=False)
        self._own_headers = headers  # aiohttp would show a session's to the proxy, outside the tunnel
        proxy = _proxy_for(url)  # `trust_env` would look for it at each request, and take keys from .netrc
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=tls, keepalive_timeout=_KEEP_ALIVE_SECONDS),
            skip_auto_headers=["Accept-Encoding"],
            auto_decompress=False,  # an `httpx2.Response` does it
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(total=timeout, connect=CONNECT_SECONDS),
            proxy=proxy,
        )

    def build_request(self, method: str, url: httpx2.URL | str, **parts: Any) -> httpx2.Request:
        return httpx2.Request(method, url, content=parts.get("content"))

    async def send(self, request: httpx2.Request, **_: Any) -> httpx2.Response:
        try:
            async with self._session.request(
                request.method,
                str(request.url),
                headers=self._own_headers,
                data=request.content or None,
                allow_redirects=False,
            ) as response:
                content = await response.read()
            return httpx2.Response(
                response.status, headers=response.raw_headers, content=content, request=request
            )
        except aiohttp.ClientHttpProxyError as error:  # its own text has the proxy's password
            raise httpx2.ProxyError(f"the proxy answers HTTP {error.status}") from None
        except aiohttp.ClientResponseError as error:  # and so may these two's
            raise httpx2.ReadError(error.message) from None
        except aiohttp.InvalidURL:
            raise httpx2.ProxyError("its address, or the proxy's, is no valid URL") from None
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            raise httpx2.ConnectError(str(error)) from None
        except TimeoutError:
            raise httpx2.ReadTimeout("") from None
        except aiohttp.ClientError as error:
            raise httpx2.ReadError(str(error) or type(error).__name__) from None

    async def aclose(self) -> None:
        await self._session.close()


def _proxy_for(url: str) -> str | None:
    """By httpx2's rules, which it does not export. Those of urllib know no 10.0.0.0/8 or *.example.com."""
    proxies = {URLPattern(pattern): proxy for pattern, proxy in get_environment_proxies().items()}
    proxy = next((proxies[each] for each in sorted(proxies) if each.matches(httpx2.URL(url))), None)
    if proxy and not proxy.lower().startswith(("http://", "https://")):
        raise JobError(
            f"The environment's proxy for {url} is not an HTTP one, and no other kind is supported. "
            "Name one in HTTPS_PROXY or HTTP_PROXY, or add the host to NO_PROXY."
        )
    return proxy

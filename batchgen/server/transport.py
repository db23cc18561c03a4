"""The HTTP client under the `openai` one. It sends through aiohttp, at a third of the usual cost."""

import ssl
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp
import httpx2

CONNECT_SECONDS = 4.0
_KEEP_ALIVE_SECONDS = 4.0  # vLLM and llama.cpp close an idle connection after 5


class Transport(httpx2.AsyncClient):
    """A request has just these headers, and none of those that `openai` takes from OPENAI_ORG_ID and other
    variables. No cookie is kept, and no redirect is followed. It is made and used on one event loop.
    """

    def __init__(self, url: str, headers: Mapping[str, str], timeout: float, tls: ssl.SSLContext) -> None:
        super().__init__(transport=httpx2.AsyncBaseTransport(), trust_env=False)
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=tls, keepalive_timeout=_KEEP_ALIVE_SECONDS),
            headers=headers,
            skip_auto_headers=["Accept-Encoding"],
            auto_decompress=False,  # an `httpx2.Response` does it
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(total=timeout, connect=CONNECT_SECONDS),
            proxy=_proxy_for(url),  # `trust_env` would look for it at each request, and take keys from .netrc
        )

    def build_request(self, method: str, url: httpx2.URL | str, **parts: Any) -> httpx2.Request:
        return httpx2.Request(method, url, content=parts.get("content"))

    async def send(self, request: httpx2.Request, **_: Any) -> httpx2.Response:
        try:
            async with self._session.request(
                request.method, str(request.url), data=request.content or None, allow_redirects=False
            ) as response:
                content = await response.read()
            return httpx2.Response(
                response.status, headers=response.raw_headers, content=content, request=request
            )
        except aiohttp.ClientHttpProxyError as error:  # its own text has the proxy's password
            raise httpx2.ProxyError(f"the proxy answers HTTP {error.status}") from None
        except aiohttp.InvalidURL:  # and so may this one's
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
    address, proxies = urlsplit(url), getproxies()
    proxy = proxies.get(address.scheme) or proxies.get("all")
    if not proxy or proxy_bypass(address.netloc) or proxy_bypass(address.hostname or ""):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"

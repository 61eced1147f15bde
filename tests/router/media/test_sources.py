"""Data URLs, and fetching from two servers on loopback, of which one is allowed."""

import asyncio
import base64
from contextlib import AsyncExitStack
from urllib.parse import quote

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Host
from yarl import URL

from cluster.config.schema import MediaConfig
from cluster.errors import RequestError
from router.media import sources
from router.media.sources import download, is_allowed, unpack

FILE = bytes(range(256)) * 4
PLAIN = base64.b64encode(FILE).decode()


@pytest.mark.parametrize(
    "url",
    [
        f"data:image/png;base64,{PLAIN}",
        f" DATA:image/jpg;charset=utf-8;BASE64, {PLAIN}\n",
        f"data:;base64,{PLAIN.rstrip('=')}",
        f"data:;base64,{base64.encodebytes(FILE).decode()}",
        f"data:;base64,{base64.urlsafe_b64encode(FILE).decode()}",
        f"data:;base64,{quote(PLAIN, safe='')}",
        f"data:image/png,{quote(FILE)}",
    ],
    ids=len,
)
def test_every_spelling_of_a_data_url_gives_the_file(url):
    assert sources.is_data_url(url)
    assert unpack(url, MediaConfig(max_bytes=len(FILE))) == FILE
    with pytest.raises(RequestError, match="max_bytes"):
        unpack(url, MediaConfig(max_bytes=len(FILE) - 1))


@pytest.mark.parametrize("content", [f"b'{PLAIN}'", "A", "é"], ids=len)
def test_broken_base64_is_refused(content):
    with pytest.raises(RequestError, match="not valid base64"):
        unpack(f"data:;base64,{content}", MediaConfig())


@pytest.mark.parametrize(
    ("entry", "url", "allowed"),
    [
        ("Cdn.test", "https://CDN.test:8443/a", True),
        ("cdn.test:443", "https://cdn.test/a", True),
        ("cdn.test:443", "http://cdn.test/a", False),
        ("cdn.test", "https://cdn.test.other.test/a", False),
        ("cdn.test", "https://cdn.test@other.test/a", False),
        ("cdn.test", "https://a.cdn.test/a", False),
        ("*.cdn.test", "https://a.b.cdn.test/a", True),
        ("*.cdn.test", "https://acdn.test/a", False),
        ("[::1]", "http://[::1]:81/a", True),
    ],
)
def test_what_an_entry_allows(entry, url, allowed):
    assert is_allowed(URL(url), [entry]) == allowed


@pytest.fixture
async def hosts():
    async def answer(request):
        visits[request.url.port] += 1
        match request.path:
            case "/file":
                return web.Response(body=FILE)
            case "/redirect":
                return web.Response(status=302, headers={"Location": request.query["to"]})
            case "/loop":
                return web.Response(status=307, headers={"Location": "/loop"})
            case "/unfinished":
                reply = web.StreamResponse()
                await reply.prepare(request)
                await reply.write(FILE)
                await over.wait()
                return reply
        return web.Response(status=404)

    over = asyncio.Event()
    async with AsyncExitStack() as stack:
        pair = []
        for _ in range(2):
            app = web.Application()
            app.router.add_get("/{path}", answer)
            pair.append(await stack.enter_async_context(Host(app, host="127.0.0.1")))
        visits = {host.port: 0 for host in pair}
        yield Hosts(*pair, visits)
        over.set()


class Hosts:
    def __init__(self, allowed, other, visits):
        self.allowed, self.other, self.visits = allowed, other, visits

    async def get(self, url, **limits):
        url = str(self.allowed.make_url(url)) if url.startswith("/") else url
        entry = f"127.0.0.1:{self.allowed.port}"
        return await download(url, MediaConfig(**{"allowed_hosts": entry} | limits))


async def test_an_allowed_host_is_fetched_from_also_by_a_redirect(hosts):
    assert await hosts.get("/file") == FILE
    assert await hosts.get("/redirect?to=file") == FILE


async def test_nothing_is_fetched_without_a_list(hosts):
    with pytest.raises(RequestError, match="fetches none"):
        await hosts.get("/file", allowed_hosts=())
    assert not any(hosts.visits.values())


async def test_another_host_is_not_reached_even_by_a_redirect(hosts):
    other = str(hosts.other.make_url("/file"))
    for url in other, f"/redirect?to={other}", f"/redirect?to={other.removeprefix('http:')}":
        with pytest.raises(RequestError, match=r"not in media\.allowed_hosts"):
            await hosts.get(url)
    assert hosts.visits == {hosts.allowed.port: 2, hosts.other.port: 0}


async def test_no_path_is_read(hosts, tmp_path):
    path = tmp_path / "own.png"
    path.write_bytes(FILE)
    for url in str(path), path.as_uri():
        with pytest.raises(RequestError, match="reads no path"):
            await download(url, MediaConfig(allowed_hosts=f"127.0.0.1:{hosts.allowed.port}"))
    with pytest.raises(RequestError, match="not http or https"):
        await hosts.get(f"/redirect?to={path.as_uri()}")


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("/missing", "answered 404"),
        ("/loop", "redirects more than 5 times"),
        ("/file", "max_bytes"),
        ("/unfinished", "max_bytes"),
        ("http://127.0.0.1:port/", "malformed"),
    ],
)
async def test_a_fetch_that_fails_says_why(hosts, url, words):
    with pytest.raises(RequestError, match=words):
        await hosts.get(url, max_bytes=len(FILE) - 1)


async def test_a_host_that_stalls_is_given_up_on(hosts, monkeypatch):
    monkeypatch.setattr(sources, "FETCH_TIMEOUT_S", 0.05)
    with pytest.raises(RequestError, match="did not arrive"):
        await hosts.get("/unfinished")

import pytest

from commutator.cli.interpret import interpret
from commutator.protocol.errors import SetupError
from tests.support.engines import spec_for
from tests.support.stack import HELLO, open_stack

PAGE = "http://localhost:3000"
CHAT = "/v1/chat/completions"
ASKED = "authorization,content-type,x-stainless-os,x-api-key,anthropic-dangerous-direct-browser-access"
PREFLIGHT = {"origin": PAGE, "access-control-request-method": "POST", "access-control-request-headers": ASKED}


def cors_headers(response):
    return {name: value for name, value in response.headers.items() if name.startswith("access-control-")}


@pytest.mark.parametrize("origins", [("https://other.example", PAGE), ("*",)])
async def test_a_page_may_ask_without_the_key_and_read_every_kind_of_response(origins):
    async with open_stack(api_key="sesame", origins=origins) as stack:
        await stack.add_worker(spec_for("echo_full"))
        response = await stack.http.options(CHAT, headers=PREFLIGHT)
        assert (response.status_code, response.headers["access-control-allow-origin"]) == (204, origins[-1])
        assert response.headers["access-control-allow-headers"].split(", ") == ASKED.split(",")
        assert "POST" in response.headers["access-control-allow-methods"]
        for path, key, body, status in [
            (CHAT, "sesame", {"messages": HELLO}, 200),
            (CHAT, "sesame", {"messages": HELLO, "stream": True}, 200),
            ("/v1/messages", "sesame", {"messages": HELLO, "max_tokens": 9, "stream": True}, 200),
            (CHAT, "sesame", {}, 400),
            (CHAT, "wrong", {"messages": HELLO}, 401),
            ("/nowhere", "sesame", {}, 404),
            ("/v1/models", "sesame", {}, 405),
        ]:
            response = await stack.http.post(path, json=body, headers={"origin": PAGE, "x-api-key": key})
            assert (response.status_code, response.headers["access-control-allow-origin"]) == (status, origins[-1])
            assert "x-request-id" in response.headers["access-control-expose-headers"]
            assert "access-control-allow-credentials" not in response.headers


async def test_other_origins_get_nothing_even_on_the_same_connection():
    async with open_stack(origins=(PAGE,)) as stack:
        assert cors_headers(await stack.http.get("/live", headers={"origin": PAGE}))
        for origin in ({}, {"origin": PAGE + "0"}, {"origin": "null"}):
            response = await stack.http.get("/live", headers=origin)
            assert (response.status_code, cors_headers(response), response.headers["vary"]) == (200, {}, "origin")
        response = await stack.http.options(CHAT, headers=PREFLIGHT | {"origin": "http://localhost"})
        assert (response.status_code, cors_headers(response)) == (403, {})
        assert "--allow-origin" in response.json()["error"]["message"]


async def test_only_header_names_are_echoed():
    async with open_stack(origins=(PAGE,)) as stack:
        response = await stack.http.options(CHAT, headers=PREFLIGHT | {"access-control-request-headers": b'a:\t"\xe9b'})
        assert response.headers["access-control-allow-headers"] == "a, b"


async def test_nothing_changes_without_the_flag(stack):
    for method, status in [("OPTIONS", 405), ("GET", 200)]:
        response = await stack.http.request(method, "/live", headers=PREFLIGHT)
        assert (response.status_code, cors_headers(response), "vary" in response.headers) == (status, {}, False)


def origins_of(*given):
    return interpret("serve", ["out=echo_full", *(f"--allow-origin={one}" for one in given)]).input.origins


def test_origins_are_kept_as_browsers_write_them():
    given = ("HTTPS://App.Example:443/", "http://[::1]:3000", "chrome-extension://abc", "*")
    assert origins_of(*given) == ("https://app.example", *given[1:])


@pytest.mark.parametrize(
    "text",
    ["", "localhost:3000", "null", "http://a/b", "https://*.a", "http://a,http://b", "http://a\n", "a://b:70000"],
)
def test_what_no_browser_would_send_is_refused(text):
    with pytest.raises(SetupError, match="is not an origin"):
        origins_of(text)

import re

import httpx2

from tests.support.waiting import wait_for
from tests.system.test_page import browser  # noqa: F401

CALL = """
const [url, key, done] = arguments;
fetch(url, {
    method: "POST",
    headers: {"authorization": `Bearer ${key}`, "content-type": "application/json", "x-stainless-lang": "js"},
    body: JSON.stringify({messages: [{role: "user", content: "hello"}], stream: true}),
}).then(async answer => done([answer.status, [...answer.headers.keys()], await answer.text()]), () => done(null));
"""


def test_a_browser_reads_streams_and_errors_only_from_an_allowed_page(start, browser):  # noqa: F811
    pages = [start("serve", "out=echo_full", "--http-port", 0) for _ in range(2)]
    allowed, other = (page.url.removesuffix("/v1") for page in pages)
    server = start("serve", "out=echo_full", "--http-port", 0, "--api-key", "sesame", "--allow-origin", allowed)
    url = f"{server.url}/chat/completions"
    browser.get(f"{allowed}/live")
    status, headers, text = browser.execute_async_script(CALL, url, "sesame")
    assert (status, "hello" in text, {"x-request-id", "x-commutator-worker"} <= set(headers)) == (200, True, True)
    assert browser.execute_async_script(CALL, url, "wrong")[0] == 401
    browser.get(f"{other}/live")
    assert browser.execute_async_script(CALL, url, "sesame") is None


def test_every_frontend_process_allows_the_origin(start):
    server = start("serve", "out=echo_full", "--http-port", 0, "--frontend-workers", 2, "--allow-origin", "*")
    base = server.url.removesuffix("/v1")
    assert server.log.count("Any web page can use the models") == 1

    def both_have_answered():
        response = httpx2.post(f"{base}/v1/chat/completions", json={}, trust_env=False)
        assert response.headers["access-control-allow-origin"] == "*"
        metrics = httpx2.get(f"{base}/metrics", trust_env=False).text
        return set(re.findall(r'frontend_requests_total\{.*process="(\d)".*\} [1-9]', metrics)) == {"0", "1"}

    wait_for(both_have_answered)

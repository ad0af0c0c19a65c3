import time

import numpy as np
import pytest

from commutator import Runtime


@pytest.mark.heavy
async def test_another_host_reads_and_writes_through_nixl(monkeypatch):
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    monkeypatch.setenv("UCX_TLS", "tcp,sm")
    source, copy, again = np.arange(1_000_000), np.zeros(999_999, np.int64), np.zeros(999_999, np.int64)
    async with Runtime("memory") as runtime:
        assert await runtime.read(runtime.offer(source).ticket | {"socket": None}, copy, offset=8) == "nixl"
        with runtime.offer(again, writable=True) as offer:
            assert await runtime.write(offer.ticket | {"socket": None}, copy) == "nixl"
            await offer.wait()
    assert np.array_equal(again, source[1:])
    # An agent that polls would use all of this time, whatever the machine's speed.
    before_s = time.process_time()
    time.sleep(1)
    assert time.process_time() - before_s < 0.2

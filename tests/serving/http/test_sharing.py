"""The front's quotas and lanes: no client crowds out another, and the total stays bounded."""

import asyncio
import json
import threading
from dataclasses import dataclass
from http.client import HTTPConnection

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fullpipe.serving.fair_semaphore import FairSemaphore
from fullpipe.serving.http.bodies import client_id
from fullpipe.serving.http.quota import MAX_OVERCOMMIT, Quota
from fullpipe.serving.protocol.errors import ApiError

pytestmark = pytest.mark.timeout(60)


@dataclass(eq=False)
class Holder:
    client: tuple[str, str]


def take(quota, client, amount):
    """The clients whose requests were evicted, or None for a refusal."""
    try:
        victims = quota.find_victims(client, amount)
    except ApiError as error:
        assert error.status == 429
        return None
    for victim in victims:
        quota.release(victim)
    quota.acquire(Holder(client), amount)
    return [victim.client for victim in victims]


def test_a_lone_client_has_the_whole_queue_and_others_still_get_their_shares():
    quota = Quota(256, "answers")
    assert [take(quota, ("a", ""), amount) for amount in (128, 128, 1)] == [[], [], None]
    assert [take(quota, ("a", "other"), amount) for amount in (1, 127, 1)] == [[], [], None]
    assert [take(quota, ("b", ""), amount) for amount in (128, 1)] == [[], None]
    assert take(quota, ("c", ""), 1) == [("a", "")]


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(0, 30), st.integers(1, 16)), max_size=60), st.integers(1, 8))
def test_however_many_users_an_address_invents_another_is_let_in(flood, amount):
    quota = Quota(16, "answers")
    for user, count in flood:
        take(quota, ("a", str(user)), count)
        assert quota.total <= MAX_OVERCOMMIT * 16
    for _ in range(amount):
        assert take(quota, ("b", ""), 1) is not None
    for user, count in flood:
        assert ("b", "") not in (take(quota, ("a", f"new {user}"), count) or ())
    assert quota.total <= MAX_OVERCOMMIT * 16


def test_slow_jobs_queue_only_behind_their_own_client_even_if_it_hangs_up():
    async def main():
        lane, release, started = FairSemaphore(), threading.Event(), []

        def job(client):
            return asyncio.create_task(lane.run_in_thread(client, lambda: started.append(client) or release.wait(20)))

        first, *others = [job(("a", "")) for _ in range(20)] + [job(("b", str(user))) for user in range(20)]
        await asyncio.sleep(0)
        for task in (first, others.pop(3)):
            task.cancel()
        assert [await lane.run_in_thread(client, int) for client in (("a", "other"), ("c", ""))] == [0, 0]
        assert len(started) <= 3
        release.set()
        await asyncio.gather(*others)
        assert len(started) == 39

    asyncio.run(main())


def test_an_ipv6_network_is_one_address_whose_hosts_are_its_users():
    first, second, other = (client_id(host, "") for host in ("2001:db8::1", "2001:db8::2:1", "2001:db8:0:1::1"))
    assert first[0] == second[0] != other[0] and first != second
    mapped = [client_id(f"::ffff:192.0.2.{host}", "")[0] for host in (1, 2)]  # as a socket on :: sees IPv4
    assert mapped == [client_id(f"192.0.2.{host}", "")[0] for host in (1, 2)] == ["192.0.2.1", "192.0.2.2"]
    assert client_id("fe80::1%eth0", "")[0] == "fe80::/64"


def post(server, body, source="127.0.0.1", **headers):
    connection = HTTPConnection(*server.address, timeout=20, source_address=(source, 0))
    connection.request("POST", "/v1/completions", json.dumps(body), headers)
    return connection


def test_clients_are_told_apart_by_address_and_the_newest_of_a_flood_is_evicted(scripted):
    scripted.text, scripted.prompts = "", []
    endless = {"prompt": "a", "n": 128, "ignore_eos": True}  # to which the script says nothing
    flood = []
    for user in "wxyz":
        flood.append(post(scripted, endless | {"user": user}))
        while len(scripted.prompts) < 128 * len(flood):
            threading.Event().wait(0.01)
    assert post(scripted, endless | {"user": "invented"}).getresponse().status == 429
    assert post(scripted, endless, **{"X-Forwarded-For": "192.0.2.1"}).getresponse().status == 429
    assert post(scripted, {"prompt": "a"}, source="127.0.0.2").getresponse().status == 200
    assert flood[-1].getresponse().status == 429
    for connection in flood:
        connection.close()


def test_more_log_probabilities_than_the_server_holds_are_refused_at_once(scripted):
    with post(scripted, {"prompt": "a" * 5000, "n": 128, "echo": True, "logprobs": 20}).getresponse() as response:
        assert response.status == 400 and "top log-probabilities" in json.load(response)["error"]["message"]

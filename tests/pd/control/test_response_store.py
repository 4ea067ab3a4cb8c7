"""What the store of responses keeps, and how much memory that takes."""

import tracemalloc

from pd.control.response_store import ResponseStore
from router.supervision import (
    DeleteResponse,
    FetchItems,
    FetchResponse,
    Found,
    NotFound,
    StoreResponse,
)


def add(store, name, tenant="a", history=(), size=1000):
    """Store a response, and return its history with its output."""
    output = name.encode().ljust(size)
    store.add(StoreResponse(tenant, name, b"{}", list(history), {f"msg_{name}": output}))
    return [*history, output]


def has(store, name, tenant="a"):
    return isinstance(store.answer(FetchResponse(tenant, name)), Found)


def fetch(store, previous=None, *items):
    return store.answer(FetchItems("a", previous, list(items), 2**30))


def test_the_response_that_was_used_least_recently_goes_first():
    store = ResponseStore(45_000)
    for name in "1234":
        add(store, name, size=10_000)
    assert fetch(store, "1", "msg_2") == Found([b"1".ljust(10_000), b"2".ljust(10_000)])
    add(store, "5", size=10_000)
    assert [name for name in "12345" if not has(store, name)] == ["3"]
    assert fetch(store, None, "msg_3") == NotFound("msg_3", is_item=True)


def test_a_tenant_cannot_push_out_one_that_holds_less_but_gives_way_to_it():
    store = ResponseStore(100_000)
    for number in range(200):
        add(store, str(number), "large", size=400 * number)
        if number % 10 == 0:
            add(store, str(number), "small")
        assert store.size <= 100_000
    assert all(has(store, str(number), "small") for number in range(0, 200, 10))


def test_a_response_that_could_never_fit_pushes_out_nothing():
    store = ResponseStore(10_000)
    add(store, "small")
    add(store, "large", size=10_000)
    assert has(store, "small") and not has(store, "large")


def test_a_chain_takes_memory_by_its_length_and_lives_as_long_as_its_last_response():
    store, history, sizes = ResponseStore(2**30), [], []
    for number in range(100, 200):
        history = add(store, str(number), history=[*history, b"Go on."])
        sizes.append(store.size)
    assert sizes[-1] == 100 * sizes[0]
    for number in range(100, 199):
        assert store.answer(DeleteResponse("a", str(number))) == Found([])
    assert fetch(store, "199") == Found(history)
    store.answer(DeleteResponse("a", "199"))
    assert store.size == 0


def test_the_bound_holds_for_the_real_memory_of_many_small_responses():
    tracemalloc.start()
    try:
        store = ResponseStore(2**20)
        for number in range(3000):
            add(store, f"resp_{number:032}", history=[b"%d" % number] * 3, size=1)
        used, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert 2**19 < used < 2**20

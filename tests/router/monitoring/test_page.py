"""The status page, in headless Chromium."""

import json
import re
import shutil
import socket
from itertools import pairwise

import psutil
import pytest
from playwright.sync_api import expect, sync_playwright

from router.errors import STARTING, ApiError
from tests.support.models.seeing import Seeing, picture, saved
from tests.support.serving.agents import TOOLS
from tests.support.serving.cluster import KEY, PATIENT, serve, stopped, until
from tests.support.serving.faulty import MIDWAY, faulty, holding
from tests.support.serving.http import ids, saying

pytestmark = pytest.mark.slow

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
PHONE, DESKTOP = {"width": 390, "height": 844}, {"width": 1200, "height": 900}
STATUS, GENERATE = "**/internal/status", "**/v1/**"


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("there is no chromium on the PATH")
    expect.set_options(timeout=20_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET)


@pytest.fixture
def visit(browser):
    """The page must raise no error, and must ask nothing of another host."""
    problems, page = [], browser.new_page()

    def visit(server):
        page.on("pageerror", problems.append)
        page.on("console", lambda note: "Security Policy" in note.text and problems.append(note))
        page.on("request", lambda sent: sent.url.startswith(server.url) or problems.append(sent))
        page.goto(server.url)
        return page

    yield visit
    page.unroute_all(behavior="ignoreErrors")
    page.close()
    assert not problems


@pytest.fixture(scope="module")
def fragile_cluster(browser, tiny, tmp_path_factory):
    """It has two routers, three tenants and every tier. `at_start` is its page's first summary."""
    files = tmp_path_factory.mktemp("f")
    (hold := files / "hold start").touch()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = ["--port", port, "--routers", 2, "--api-key", KEY, "other", "--admin-key", "admin"]
    options += ["--kv-offloading-size", 2**-7, "--kv-disk-path", files / "kv"]
    options += ["--set", "stage.always_load=true"]
    with faulty(tiny, files, *options, *PATIENT, wait=False) as running:
        with browser.new_page() as page:
            until((files / "held").exists, seconds=120)
            page.goto(f"http://127.0.0.1:{port}")
            expect(log_in(page).locator(".worker")).to_have_count(2, timeout=60_000)
            running.at_start = page.locator("#summary").text_content()
        hold.unlink()
        running.wait_until_ready()
        # Each of these requests has a connection of its own, which no dead router can have held.
        running.http.headers["Connection"] = "close"
        yield running


@pytest.fixture
def fragile(fragile_cluster):
    """A cluster whose workers and routers a test may kill."""
    yield fragile_cluster
    fragile_cluster.wait_until_whole()
    fragile_cluster.assert_nothing_held()


def log_in(page, key=KEY):
    page.get_by_label("API key").fill(key)
    page.get_by_role("button", name="Open").click()
    return page


def ask(page, prompt, **fields):
    page.get_by_label("Prompt", exact=True).fill(prompt)
    for name, value in fields.items():
        page.locator(f"[name={name}]").fill(str(value))
    page.get_by_role("button", name="Send").click()


def add_to_requests(page, fields):
    """Add fields for which the form has no box."""
    page.route(
        GENERATE, lambda route: route.continue_(post_data=route.request.post_data_json | fields)
    )


def change_status(page, change):
    def fulfill(route):
        change(status := route.fetch().json())
        route.fulfill(json=status)

    page.route(STATUS, fulfill)


def test_the_playground_sends_pictures_only_to_a_model_that_can_see(visit, tiny_cluster, tmp_path):
    page = visit(tiny_cluster)
    expect(page.locator(".worker")).to_have_count(2)
    expect(page.get_by_label("images")).to_be_hidden()
    Seeing(tmp_path, "qwen3_vl")
    with serve(tmp_path, "--both", 1, "--dtype", "float32", "--kv-tokens", 256) as server:
        with page.context.browser.new_page() as other:
            other.goto(server.url)
            file = {"name": "a.png", "mimeType": "image/png", "buffer": saved(picture(40, 24))}
            other.get_by_label("images").set_input_files(file)
            ask(other, "What?", max_tokens=2)
            expect(other.locator("#reply-facts")).to_contain_text("first token after")
        until(lambda: server.count("encoded_frames") == 1)


def status_of(server, key):
    headers = {"Authorization": f"Bearer {key}"}
    return server.http.get("/internal/status", headers=headers).json()


def test_the_page_follows_workers_plots_and_requests_as_they_change(visit, server):
    page = visit(server)
    expect(page.locator("#summary")).to_have_text("2 of 2 workers ready · 0 streaming · 0 waiting")
    expect(page.locator("#workers h2")).to_have_text(["Prefill", "Decode", "Routers"])
    expect(page.locator("#login")).to_be_hidden()
    expect(page.locator("#verdict")).to_contain_text("short")
    row = page.locator(".request").last
    with server.stream([9] * 77, max_tokens=8000) as response:
        until(lambda: server.workers("decode")[0]["pages_used"] > 5)  # more than the prompt's
        with stopped(server, "decode"):  # or the stream could end before the page has shown it
            expect(page.locator(".worker").last).to_contain_text("1 request ·")
            expect(page.locator(".worker").last).not_to_contain_text("lease0 of")
            expect(row).to_contain_text("streaming")
            response.close()
            expect(row).to_contain_text("abort")
    expect(row).to_contain_text("prefill-0 → decode-177 in")
    expect(row.locator(".track span")).to_have_class(["queue", "prefill", "transfer", "decode"])
    expect(page.locator("#plots")).not_to_contain_text("nothing yet")


def test_the_page_asks_for_the_key_and_keeps_it_for_the_tab(visit, guarded):
    page = log_in(visit(guarded), "wröng ✓")
    expect(page.locator("#login-problem")).to_have_text("That key is wrong.")
    expect(page.locator("main")).to_be_hidden()
    expect(log_in(page).locator(".worker")).to_have_count(2)
    page.reload()
    expect(page.locator(".worker")).to_have_count(2)


def test_tokens_are_coloured_by_their_exit_depth(visit, guarded):
    page = log_in(visit(guarded))
    page.get_by_label("as a chat").uncheck()
    ask(page, "abc", max_tokens=30, exit_threshold=0.7)
    expected = guarded.complete("abc", max_tokens=30, exit_threshold=0.7, ignore_eos=False)
    expect(page.locator("#reply-facts")).to_contain_text("prefill-0 → decode-1")
    assert page.locator("#reply").text_content() == expected["text"]
    colours = page.locator("#reply span").evaluate_all("all => all.map(s => s.style.background)")
    pairs = set(zip(expected["exit_depths"], colours, strict=True))
    assert len(pairs) == len(set(colours)) == len(set(expected["exit_depths"])) > 1


def test_markup_from_a_model_or_its_name_stays_text(visit, guarded):
    add_to_requests(page := log_in(visit(guarded)), saying(ids(guarded, "<hr>")))
    ask(page, "?")
    expect(page.locator("#reply")).to_have_text("<hr>")
    expect(page.locator("#model")).to_have_text("org/<hr>looped")
    assert page.locator("hr").count() == 0


def test_a_refusal_is_shown_and_so_is_a_router_that_is_gone(visit, guarded):
    page = log_in(visit(guarded))
    ask(page, "a" * 300)
    expect(page.locator("#reply-problem")).to_contain_text("maximum context length is 256")
    page.route(STATUS, lambda route: route.abort())
    expect(page.locator("#summary")).to_have_text("the router does not answer")
    page.unroute(STATUS)
    expect(page.locator("#summary")).to_contain_text("2 of 2 workers ready")


def test_the_page_shows_the_ranks_of_a_group(visit, server):
    change_status(page := visit(server), lambda status: status["workers"][1].update(pids=[1] * 4))
    expect(page.locator(".worker").last).to_contain_text("decode-1 · 4 ranks")
    expect(page.locator(".worker").first).not_to_contain_text("rank")


def test_a_server_that_is_starting_says_so_in_its_own_words(visit, fragile):
    assert fragile.at_start.startswith(f"{STARTING} · 0 of 2 workers ready")
    page = log_in(visit(fragile))
    # This is the reply until a router has the model's files.
    page.route(STATUS, lambda route: route.fulfill(status=503, json=ApiError(503, STARTING).body))
    expect(page.locator("#summary")).to_have_text(STARTING)


@pytest.mark.parametrize(("role", "moment"), [("decode", "stream"), ("prefill", "prompt")])
def test_a_lost_worker_its_replacement_and_the_resume_are_shown(visit, fragile, role, moment):
    add_to_requests(page := log_in(visit(fragile)), MIDWAY | {"ignore_eos": True})
    (victim,), pair = fragile.workers(role), " → ".join(w["id"] for w in fragile.workers())
    loss, row = page.locator(".loss").first, page.locator(".request").last
    with holding(fragile, "start"):
        with holding(fragile, moment) as wait_until_held:
            ask(page, role, max_tokens=30)
            expect(row).to_contain_text("streaming" if role == "decode" else "waiting")
            wait_until_held()
            fragile.kill(victim)
            expect(row.locator(".interruption")).to_be_visible()
        expect(page.locator("#reply-facts")).to_contain_text("1 resume · length")
        expect(loss).to_contain_text(f"{victim['id']} was lost.")
        (replacement,) = fragile.workers(role)
        expect(loss).to_contain_text(f"{replacement['id']} took its place, and is starting.")
        expect(page.locator("#tiers")).not_to_contain_text(victim["id"])
    (survivor,) = [w["id"] for w in fragile.workers() if w["role"] != role]
    expect(row).to_contain_text(re.compile(f"^{survivor}.* 30 out"))
    when = r"after \d+ tokens" if role == "decode" else "before its first token"
    # A decode worker may report the loss of its source before the router has heard of it.
    why = f"{victim['id']} was lost" + "|the hand-off failed" * (role == "prefill")
    note = re.compile(f"moved from {pair} {when}: ({why})")
    expect(row.locator(".interruption")).to_have_text(note)
    expect(row.locator(".track .interrupted")).to_be_visible()
    fragile.wait_until_whole()
    expect(loss).to_contain_text("took its place, and is ready.")

    other, admin = status_of(fragile, "other"), status_of(fragile, "admin")
    assert not other["requests"] and admin["requests"][-1]["interruptions"]
    assert "its process was killed" in admin["losses"][-1]["reason"]
    assert other["losses"] == [each | {"reason": ""} for each in admin["losses"]]


def test_the_page_shows_where_all_routers_prompts_came_from_and_the_disk_once(visit, fragile):
    page, prompt = log_in(visit(fragile)), [*range(50, 90)]
    fragile.complete([*prompt, *fragile.complete(prompt, max_tokens=40)["token_ids"]])
    expect(page.locator(".request").last).to_contain_text("80 in (64 cached, 32 from peer), 16 out")
    origins = "computed", "pool", "peer", "host", "disk"
    tokens = [int(fragile.count("prompt_tokens_by_source", origin=each)) for each in origins]
    labels = [
        re.compile(rf"^{each} {n:,} \(\d+%\)$") for each, n in zip(origins, tokens, strict=True)
    ]
    expect(page.locator("#origins span")).to_have_text(labels)
    widths = page.locator("#origins-bar div").evaluate_all("all => all.map(d => d.offsetWidth)")
    assert widths == pytest.approx([n * sum(widths) / sum(tokens) for n in tokens], abs=2)
    names = [worker["id"] for worker in fragile.workers()]
    rows = [rf"{name} pool[\d.]+ [KM]iB of " for name in names]
    rows += [rf"{name} host[\d.]+ [KM]iB of 8.0 MiB" for name in names]
    rows += [r"disk[\d.]+ [KM]iB of 16.0 GiB"]
    expect(page.locator(".tier")).to_have_text([re.compile(f"^{row}") for row in rows])


def test_a_disk_is_shown_for_each_host_and_is_never_summed(visit, server):
    def spread(status):
        disks = [("a", 3), ("a", 2), ("b", 1)]
        status["workers"] = [
            status["workers"][0]
            | {"host": host, "tiers": {"disk": {"used_bytes": gib * 2**30, "max_bytes": 2**32}}}
            for host, gib in disks
        ]

    change_status(page := visit(server), spread)
    rows = ["disk of a3.0 GiB of 4.0 GiB", "disk of b1.0 GiB of 4.0 GiB"]
    expect(page.locator(".tier")).to_have_text(rows)
    widths = page.locator(".tier .from-disk").evaluate_all("all => all.map(d => d.style.width)")
    assert widths == ["75%", "25%"]


def test_the_plots_keep_their_past_when_routers_are_lost(visit, fragile):
    def plotted(seconds):
        return [second for second in seconds if second["tokens"]]

    page = log_in(visit(fragile), "admin")
    expect(page.locator(".router")).to_have_text(["router-0ready", "router-1ready"])
    fragile.complete([1], max_tokens=500)
    served_at = status_of(fragile, KEY)["now"]
    until(lambda: status_of(fragile, KEY)["now"] >= int(served_at) + 1)  # its second is complete
    last = plotted(status_of(fragile, KEY)["seconds"])[-1]
    for router in [psutil.Process(each["pid"]) for each in fragile.routers()]:
        router.kill()  # both, since either may have served the request
        router.wait(20)
    until(lambda: [router["state"] for router in fragile.routers()] == ["ready"] * 2, seconds=120)
    expect(page.locator(".router")).to_have_text([re.compile("router-[23]ready")] * 2)
    for name in ("router-0", "router-1"):
        loss = page.locator(".loss", has_text=f"{name} was lost: its process was killed")
        expect(loss).to_contain_text(re.compile("no longer listed. router-[23] took its place"))
    expect(page.locator("#plots")).not_to_contain_text("nothing yet")
    assert plotted(status_of(fragile, KEY)["seconds"])[-1] == last


def test_the_playground_waits_through_keep_alives(visit, guarded):
    add_to_requests(page := log_in(visit(guarded)), saying(ids(guarded, "wxyz")))
    with stopped(guarded):
        ask(page, "?")
        expect(page.locator("#summary")).to_contain_text("1 waiting")
        with guarded.stream("a") as later:  # the page's stream has been silent for longer
            assert next(later.iter_lines()) == ": keep-alive"
        expect(page.locator("#reply-facts")).to_have_text("waiting for the first token")
    expect(page.locator("#reply")).to_have_text("wxyz")
    expect(page.locator("#reply-problem")).to_be_empty()


def test_the_playground_reads_any_event_and_keeps_the_text_before_an_error(visit, server):
    def chunk(**choice):
        return f"data: {json.dumps({'choices': [choice]})}\n\n"

    stream = (
        ": one\n: two\n\n" + chunk(delta={"role": "assistant"}) + chunk(delta={"content": None})
    )
    stream += ": inside\r\nid: 1\r\n" + chunk(delta={"content": "so"}).replace("\n", "\r\n")
    stream += 'data:{"choices":\ndata: []}\n\ndata:\n\n' + chunk(delta={"content": " far"})
    error = f"event: error\ndata: {json.dumps(ApiError(500, 'it failed').body)}\n\n"
    page = visit(server)
    for ending, problem in (error, "it failed"), ("data: {", "the reply broke off"):
        page.route(GENERATE, lambda route, _, body=stream + ending: route.fulfill(body=body))
        ask(page, "?")
        expect(page.locator("#reply-problem")).to_have_text(problem)
        expect(page.locator("#reply")).to_have_text("so far")


def test_a_thought_is_dimmed_and_comes_before_the_answer_and_the_calls(visit, scripted):
    add_to_requests(page := log_in(visit(scripted)), scripted.says["thought"] | {"tools": TOOLS})
    ask(page, "?")
    expect(page.locator("#reply-facts")).to_contain_text("tool_calls")
    parts = page.locator("#reply > div")
    expect(parts).to_have_text(["It may rain.", "One moment.", 'weather {"city": "Oslo"}'])
    opacities = parts.evaluate_all("all => all.map(part => +getComputedStyle(part).opacity)")
    assert opacities[0] < opacities[1] == 1
    assert all(a.bounding_box()["y"] < b.bounding_box()["y"] for a, b in pairwise(parts.all()))


def test_fields_that_the_model_has_lost_are_neither_checked_nor_sent(visit, server):
    page = visit(server)
    change_status(page, lambda status: status["limits"].update(loops=4, has_gate=True))
    page.get_by_label("max loops").fill("3")
    page.get_by_label("exit threshold").fill("7")  # which is out of range
    page.unroute_all(behavior="wait")
    expect(page.get_by_label("max loops")).to_be_hidden()
    with page.expect_response(GENERATE) as reply:
        ask(page, "?", max_tokens=2)
    assert reply.value.ok
    assert not reply.value.request.post_data_json.keys() & {"max_loops", "exit_threshold"}


@pytest.mark.parametrize("size", [PHONE, DESKTOP], ids=["phone", "desktop"])
def test_the_button_stays_in_place_and_stops_whatever_the_form_holds(visit, server, size):
    (page := visit(server)).set_viewport_size(size)
    expect(button := page.locator("#send")).to_be_visible()
    place = button.bounding_box()
    with stopped(server), server.stream([1], n=8):
        ask(page, "?")
        expect(page.locator("#summary")).to_contain_text("9 waiting")
        expect(button).to_have_text("Stop")
        assert button.bounding_box() == place
        page.get_by_label("Prompt", exact=True).clear()
        page.get_by_label("max tokens").fill("0")
        button.click()
        expect(page.locator("#summary")).to_contain_text("8 waiting")
        expect(page.locator("#reply-facts")).to_have_text("stopped")
    ask(page, "?", max_tokens=3)
    expect(page.locator("#depths")).to_contain_text("1 loop")
    assert button.bounding_box() == place


def test_every_part_fits_a_narrow_screen(visit, guarded):
    def widen(status):
        long = "w" * 80
        status.update(model=long, running=10**6, waiting=10**6)
        status["losses"] = [{"id": "decode-9", "at": 0, "reason": long, "replacement": "decode-10"}]
        status["prompt_tokens"] = dict.fromkeys(status["prompt_tokens"], 10**12)
        for worker in status["workers"]:
            usage = {"used_bytes": 10**12, "max_bytes": 10**12}
            worker.update(host=long + worker["id"], tiers=dict.fromkeys(["pool", "disk"], usage))
            worker.update(requests=1000, leases=1000, pages_used=10**6, pages_total=10**6)
        for request in status["requests"]:
            request.update(prompt_tokens=10**6, cached_tokens=10**6, outputs=10**5)
            request["loaded_tokens"] = dict.fromkeys(request["loaded_tokens"], 10**5)
            moved = {"after_s": 0, "outputs": 5, "prefill": "prefill-10", "decode": "decode-11"}
            request["interruptions"] = [moved | {"cause": "decode-11 was lost"}]

    def out_of_view():
        return page.locator("body *:not(path)").evaluate_all(
            """all => all.filter(node => node.getBoundingClientRect().right > innerWidth)
                .map(node => node.outerHTML.slice(0, 80))"""
        )

    (page := visit(guarded)).set_viewport_size(PHONE)
    expect(page.locator("#login")).to_be_visible()
    assert not out_of_view()
    log_in(page).get_by_label("as a chat").uncheck()
    ask(page, "abc", max_tokens=60, exit_threshold=0.7)
    expect(page.locator("#reply-facts")).to_contain_text("decode-1")
    change_status(page, widen)
    expect(page.locator(".loss")).to_be_visible()
    for width in (320, 390, 700, 900):
        page.set_viewport_size(PHONE | {"width": width})
        assert not out_of_view()
        assert page.evaluate("() => document.querySelector('.track').clientWidth") > 200

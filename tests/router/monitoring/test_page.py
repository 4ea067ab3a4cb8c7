"""The status page, in headless Chromium."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.serving.cluster import KEY, stopped, until
from tests.support.serving.http import ids, saying

pytestmark = pytest.mark.slow

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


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
    page.close()
    assert not problems


def log_in(page, key=KEY):
    page.get_by_label("API key").fill(key)
    page.get_by_role("button", name="Open").click()
    return page


def ask(page, prompt, **fields):
    page.get_by_label("Prompt", exact=True).fill(prompt)
    for name, value in fields.items():
        page.locator(f"[name={name}]").fill(str(value))
    page.get_by_role("button", name="Send").click()


def test_the_page_follows_workers_plots_and_requests_as_they_change(visit, server):
    page = visit(server)
    expect(page.locator("#summary")).to_have_text("2 of 2 workers ready · 0 streaming · 0 waiting")
    expect(page.locator("#workers h2")).to_have_text(["Prefill", "Decode"])
    expect(page.locator("#login")).to_be_hidden()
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
    page, forced = log_in(visit(guarded)), saying(ids(guarded, "<hr>"))
    page.route(
        "**/v1/chat/completions",
        lambda route: route.continue_(post_data=route.request.post_data_json | forced),
    )
    ask(page, "?")
    expect(page.locator("#reply")).to_have_text("<hr>")
    expect(page.locator("#model")).to_have_text("org/<hr>looped")
    assert page.locator("hr").count() == 0


def test_a_refusal_is_shown_and_so_is_a_router_that_is_gone(visit, guarded):
    page = log_in(visit(guarded))
    ask(page, "a" * 300)
    expect(page.locator("#reply-problem")).to_contain_text("maximum context length is 256")
    page.route("**/internal/status", lambda route: route.abort())
    expect(page.locator("#summary")).to_have_text("the router does not answer")
    page.unroute("**/internal/status")
    expect(page.locator("#summary")).to_contain_text("2 of 2 workers ready")


def test_the_page_shows_the_ranks_of_a_group(browser, server):
    def with_ranks(route):
        status = route.fetch().json()
        status["workers"][1]["pids"] *= 4
        route.fulfill(json=status)

    page = browser.new_page()
    page.route("**/internal/status", with_ranks)
    page.goto(server.url)
    expect(page.locator(".worker").last).to_contain_text("decode-1 · 4 ranks")
    expect(page.locator(".worker").first).not_to_contain_text("rank")
    page.unroute_all(behavior="ignoreErrors")
    page.close()

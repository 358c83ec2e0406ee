import os
import re
import shutil
from base64 import b64encode

import pytest
from playwright.sync_api import expect, sync_playwright
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Mount, Route

from support.conversation import calls, result, sql, turns
from support.viewer import TOKEN, awkward_texts, served, serving
from turnledger import Ledger, Media, Message, Reasoning, Text, ToolCall, create_viewer
from turnledger.cli.demo import inquiry

QUIET = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
]
ODD_ID = "../a/%2F?b#\0 é\n."

expect.set_options(
    timeout=60_000
)  # A condition that holds ends the wait, however slow the machine.


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on the path.")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=QUIET)
        yield browser
        browser.close()


class Site:
    """A host application with the viewer mounted twice, and a route that no page may ask for."""

    def __init__(self, ledger):
        self.ledger, self.baited = ledger, []
        self.app = Starlette(
            routes=[
                Mount("/audit", create_viewer(ledger, hosts=["127.0.0.1"])),
                Mount("/locked", create_viewer(ledger, token=TOKEN)),
                Route("/bait", lambda request: self.baited.append(request.url) or Response()),
            ]
        )


@pytest.fixture(scope="module")
def site():
    with Ledger("memory://") as ledger:
        inquiry.run(ledger, "demo")
        site = Site(ledger)
        with served(site.app) as site.url:
            yield site


@pytest.fixture(scope="module")
def page(browser, site):
    with browser.new_context(base_url=site.url) as context:
        yield context.new_page()


@pytest.mark.long
def test_a_reader_goes_from_the_list_through_search_and_time_to_a_request(page, site):
    complaints = []
    page.on("pageerror", lambda error: complaints.append(error))
    page.on("console", lambda said: complaints.append(said.text))
    page.goto("/audit")
    expect(page.get_by_role("row", name="tanks cracking")).to_contain_text("archived")
    page.get_by_role("searchbox").fill("brittle night")
    page.keyboard.press("Enter")
    page.get_by_role("link", name="all night").click()
    expect(page.locator("article:has(mark:target)")).to_contain_text("leaves plastic brittle")
    expect(page.locator("mark:target")).to_be_in_viewport()

    page.get_by_text(re.compile(r"Replaced \d+ messages")).click()
    expect(page.locator(".replaced")).to_contain_text("Is this bad luck")

    [compaction] = site.ledger.events(session_id="demo-inquiry", type="compacted")
    page.get_by_role("link", name="Time travel").click()
    page.get_by_role("slider").fill(str(compaction.version))
    expect(page.locator(".change")).to_contain_text("compacted")
    expect(page.locator("#moment .rows")).not_to_contain_text("Is this bad luck")
    page.get_by_role("heading", level=1).click()
    page.keyboard.press("ArrowLeft")
    expect(page).to_have_url(re.compile(f"/at/{compaction.version - 1}$"))
    expect(page.locator("#moment .rows")).to_contain_text("Is this bad luck")
    page.reload()
    expect(page.get_by_role("slider")).to_have_value(str(compaction.version - 1))

    page.get_by_role("link", name="Model call 5:").click()
    usage = site.ledger.call("demo-inquiry", 5).usage
    expect(page.locator(".figures")).to_contain_text(f"{usage.input_tokens:,}")
    shown = page.locator(".request").evaluate("request => JSON.parse(request.textContent)")
    assert shown == site.ledger.request("demo-inquiry", 5)
    assert complaints == []


def hostile_session(ledger, id, bait):
    markup = (
        f'"></title></pre><script>fetch("{bait}")</script><img src="{bait}" onerror="ran=1">'
        f'<iframe src="{bait}"></iframe><link rel="stylesheet" href="{bait}">'
    )
    text = (
        f"{markup}\n\n![pixel]({bait}) [a](javascript:ran=1) [b](JaVa&#115;cript:ran=1) "
        f"[c](data:text/html,x) [d](/bait) <javascript:ran=1> [safe]({bait})\n\n"
        f"```{markup}\ncode\n```\n\n[hidden]: {bait} 'still shown'"
    )
    drawing = b64encode(f'<svg><image href="{bait}"/></svg>'.encode()).decode()
    images = (
        Media("image", url=bait),
        Media("image", "image/svg+xml", drawing),
        Media("image", "image/png", drawing, filename=markup),
    )
    session = ledger.create(
        id, title=markup, user=markup[:200], labels={markup[:200]: markup[:200]}
    )
    session.append(Message("user", (Text(text), *images), name=markup))
    session.append(Message("assistant", (Reasoning(text), ToolCall("c", markup[:200], markup))))
    session.append(Message.tool_result("c", text))
    session.remember(markup, why=markup)
    session.compact(lambda request: text, keep_turns=0)


@pytest.mark.long
def test_hostile_text_does_nothing_even_without_the_content_policy(browser, site, tmp_path):
    bait = f"{site.url}bait"
    hostile_session(site.ledger, "hostile", bait)
    exported = tmp_path / "hostile.html"
    exported.write_text(site.ledger.html("hostile"), "utf-8")
    paths = ["", "search?q=pixel+script", "knowledge", "sessions/hostile/at/3", "sessions/hostile"]
    with browser.new_context(bypass_csp=True) as context:
        page = context.new_page()
        for url in (*(f"{site.url}audit/{path}" for path in paths), exported.as_uri()):
            page.goto(url)
            assert page.locator("body :is(script, iframe, link, img, [onerror])").count() == 0
            assert page.evaluate("window.ran") is None
            assert "<script>fetch" in page.locator("main").text_content()
            live = page.locator(".prose a").evaluate_all("links => links.map(link => link.href)")
            assert set(live) <= {bait}
        assert live and "still shown" in page.locator("main").text_content()
    assert site.baited == []


def test_the_content_policy_stops_markup_that_got_through(page, site, tmp_path):
    exported = tmp_path / "demo.html"
    exported.write_text(site.ledger.html("demo-inquiry"), "utf-8")
    slip_in = """bait => new Promise(done => {
        document.body.insertAdjacentHTML("beforeend", `<img src="${bait}" onerror="ran=1">`);
        document.body.lastChild.addEventListener("error", done);
    })"""
    for url in ("/audit/sessions/demo-inquiry", exported.as_uri()):
        page.goto(url)
        expect(page.locator(".columns")).to_have_css("display", "grid")
        assert page.locator("article img").evaluate("image => image.naturalWidth") > 0
        page.evaluate(slip_in, f"{site.url}bait")
        assert page.evaluate("window.ran") is None
    assert site.baited == []


def test_a_long_session_fetches_its_panels_after_it_opens(page, site):
    session = site.ledger.create("long")
    session.append(*turns(300), Message.user("Pay"))
    session.append(Message.assistant(tool_calls=[ToolCall("c1", "pay")]))
    page.goto("/audit/sessions/long")
    expect(page.locator(".verdict")).to_contain_text("603 events")
    expect(page.locator(".notice")).to_contain_text("turnledger resolve long c1")
    expect(page.locator(".plot")).to_be_visible()


@pytest.mark.long
def test_signing_in_and_time_travel_work_without_scripts_on_any_id(browser, site):
    site.ledger.create(ODD_ID, user="odd").append(*turns(2))
    with browser.new_context(java_script_enabled=False) as context:
        page = context.new_page()
        page.goto(f"{site.url}locked/?user=odd")
        page.get_by_label("Token").fill(TOKEN)
        page.keyboard.press("Enter")
        page.locator(".name a").click()
        page.get_by_role("link", name="Time travel").click()
        page.get_by_role("spinbutton").fill("3")
        page.keyboard.press("Enter")
        expect(page.locator(".change")).to_contain_text("Version 3")
        page.get_by_role("link", name="Previous version").click()
        expect(page.locator("#moment article")).to_have_count(1)
        expect(page.get_by_role("slider")).to_have_count(0)
        assert TOKEN not in page.url + str(context.cookies())


@pytest.mark.long
def test_the_printed_address_signs_in_and_another_port_learns_nothing(browser, on_disk, url):
    heard = []
    neighbour = Starlette(
        routes=[Route("/{path:path}", lambda request: heard.append(request.headers) or Response())]
    )
    with served(neighbour) as next_door, serving(url) as address, browser.new_context() as context:
        plain, token = address.split("?token=")
        on_disk.create("s").append(Message.assistant(f"See next door: {next_door}sessions/s"))
        page = context.new_page()
        page.goto(f"{plain}sessions/s")
        expect(page.get_by_label("Token")).to_be_visible()

        page.goto(address)
        page.locator(".name a").click()
        page.go_back()
        expect(page.locator(".name a")).to_be_visible()
        assert token not in page.url + page.content() + page.evaluate("document.referrer")

        page = context.new_page()
        page.goto(f"{plain}sessions/s?around=2#v2")
        expect(page.locator("article:target")).to_contain_text("next door")
        [cookie] = context.cookies()
        page.get_by_role("link", name=next_door).evaluate("link => link.target = ''")
        with page.expect_response(f"{next_door}sessions/s"):
            page.get_by_role("link", name=next_door).click()
        context.new_page().goto(next_door)
    assert len(heard) >= 2
    for secret in (token, cookie["value"], cookie["path"]):
        assert secret not in str(heard)


def test_damage_found_after_a_page_opens_takes_its_messages_away(page, on_disk, path):
    on_disk.create("s").append(*turns(300))
    on_disk.project()
    sql(path, "UPDATE turnledger_events SET body = x'7b7d' WHERE version = 9")
    with served(create_viewer(on_disk, hosts=["127.0.0.1"])) as url:
        page.goto(f"{url}sessions/s", wait_until="commit")
        expect(page.locator(".notice")).to_contain_text("Quarantined at version 9")
        expect(page.locator("article")).to_have_count(0)


def test_the_chart_follows_the_slider_to_another_stretch(page, site, monkeypatch):
    monkeypatch.setattr("turnledger.web.session_model._CHARTED", 10)
    site.ledger.create("stretches").append(*turns(10))
    page.goto("/audit/sessions/stretches/at")
    expect(page.locator(".chart")).to_have_attribute("data-first", "12")
    page.get_by_role("slider").fill("5")
    expect(page.locator(".chart")).to_have_attribute("data-first", "2")
    expect(page.locator(".now")).to_have_attribute("visibility", "visible")


def test_a_browser_shows_what_users_and_tools_said_as_it_is_stored(page, site, tmp_path):
    texts, session = list(awkward_texts(32, seed=1)), site.ledger.create("exact")
    for said, given in zip(texts[::2], texts[1::2], strict=True):
        session.append(Message.user(said), calls("c"), result("c", given))
    exported = tmp_path / "exact.html"
    exported.write_text(site.ledger.html("exact"), "utf-8")
    # innerText is what is drawn, so it loses any space that a style lets collapse.
    read = """texts => texts.map(text => {
        text.closest("details")?.setAttribute("open", "");
        for (const box of text.querySelectorAll(".control")) {
            if (!box.offsetWidth) return null;
            box.textContent = `{${box.title}}`;
        }
        return text.innerText;
    })"""
    for url in ("/audit/sessions/exact", exported.as_uri()):
        page.goto(url)
        shown = page.locator(".row:is(.user, .tool) .text").evaluate_all(read)
        assert [re.sub(r"{U\+(\w+)}", lambda m: chr(int(m[1], 16)), t) for t in shown] == texts


@pytest.mark.long
def test_no_page_is_wider_than_a_small_phone(browser, site):
    paths = [
        "",
        "knowledge",
        "usage",
        "tool-calls",
        *(f"sessions/demo-inquiry{end}" for end in ("", "/at/30", "/calls/5")),
    ]
    with browser.new_context(viewport={"width": 320, "height": 640}) as context:
        page = context.new_page()
        for path in paths:
            page.goto(f"{site.url}audit/{path}")
            assert page.evaluate("document.documentElement.scrollWidth") == 320, path

"""The page, in headless Chromium."""

import re
import shutil
import threading
from contextlib import closing
from dataclasses import replace

import pytest
from playwright.sync_api import expect, sync_playwright

from finback.core.placement import ExpertReport, StagePlacement
from finback.server.http.listening import listen, url_of
from finback.server.run import Server
from finback.server.settings import Settings
from finback.stage.interface import StageHealth
from support.cluster import Nodes
from support.scripted import Pause, scripted_model
from support.serving import scripted_server
from support.vocabularies import small_vocabulary
from support.waiting import PATIENCE, eventually

MARKUP = '<img src="/fetched" onerror="window.ran = true"><script>window.ran = true</script>'
PHONE = {"viewport": {"width": 360, "height": 640}, "is_mobile": True, "has_touch": True}
ADVICE = "Check that finback serve is running"


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on PATH")
    expect.set_options(timeout=PATIENCE * 1000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu"])


@pytest.fixture
def page(browser, request):
    """Fails the test if a script throws, or if the page breaks its own security policy."""
    errors = []

    def note_violation(message):
        if "Content Security Policy" in message.text:
            errors.append(message.text)

    with browser.new_context(**getattr(request, "param", {})) as context:
        page = context.new_page()
        page.set_default_timeout(PATIENCE * 1000)
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", note_violation)
        yield page
    assert not errors


def ask(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")
    return page.locator(".answer").last


def finished(answer):
    expect(answer).to_have_attribute("aria-busy", "false")
    return answer


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def centre(locator):
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def bodies(page, route):
    """Returns a list that collects the JSON of the page's requests to a route."""
    found = []
    page.on("request", lambda sent: sent.url.endswith(route) and found.append(sent.post_data_json))
    return found


def test_a_chat_streams_folds_its_thinking_and_stops(page):
    with scripted_server() as server:
        page.goto(server.url)
        with Pause() as pause:
            server.says("Let me see.", pause, "</think>It is **杭**.")
            answer = ask(page, "Where?")
            expect(answer.get_by_text("Let me see")).to_be_visible()
        expect(answer).to_have_attribute("aria-busy", "false")
        expect(answer.locator("strong")).to_have_text("杭")
        expect(answer.get_by_text("Let me see.")).to_be_hidden()
        answer.get_by_text("Thinking").click()
        expect(answer.get_by_text("Let me see.")).to_be_visible()

        page.get_by_label("Think").uncheck()
        with Pause() as pause:
            server.says("Because ", pause, "x" * 500)
            expect(ask(page, "Why?")).to_contain_text("Because")
            page.get_by_role("button", name="Stop").click()
            expect(answer).to_contain_text("Stopped")
            eventually(lambda: server.http.get("/status").json()["open_requests"] == 0)
        eventually(lambda: server.model.stats().used_slots == 0)
        assert server.last.sampled < 20
        assert "Where?<｜Assistant｜></think>It is **杭**." in server.last_prompt

        page.get_by_role("button", name="New chat").click()
        server.says("abc", RuntimeError("the device fell off"))
        expect(ask(page, "Again").locator(".error")).to_contain_text("the device fell off")
        expect(page.get_by_role("status")).to_have_text("Failed")
        assert "Where?" not in server.last_prompt
    expect(page.get_by_role("status")).to_have_text("Unreachable")


def test_text_never_runs_as_html(page, server):
    fetched = []
    page.on("request", lambda request: fetched.append(request.url))
    page.goto(server.url)
    server.says(f"{MARKUP}</think>{MARKUP} ![a]({server.url}/fetched) [b](javascript:c)")
    answer = ask(page, MARKUP)
    expect(answer).to_have_attribute("aria-busy", "false")
    assert page.get_by_role("log").text_content().count(MARKUP) == 3
    assert page.get_by_role("log").locator("img, script").count() == 0
    assert page.evaluate("window.ran") is None
    assert all(url.startswith(server.url) and "fetched" not in url for url in fetched)
    expect(answer.get_by_role("link")).to_have_text(["a"])

    # The policy is a second line of defence.
    with pytest.raises(Exception, match="TrustedHTML"):
        page.evaluate("document.body.innerHTML = '<b></b>'")


def test_the_dashboard_asks_for_the_key_and_follows_the_server(page):
    first = StagePlacement(
        device="cuda:0",
        layers=range(20),
        embedding=True,
        head=False,
        backend="triton",
        bytes=20 * 2**30,
        budget=24 * 2**30,
        hot_experts=1120,
        cold_experts=4000,
    )
    second = replace(first, node=MARKUP, layers=range(20, 43), embedding=False, head=True)
    with scripted_server(api_key="sesame") as server:
        page.goto(server.url)
        for key, outcome in [("wrong", "refused that key"), ("sesame", "context of 4,096")]:
            page.get_by_label("API key").fill(key)
            page.keyboard.press("Enter")
            expect(page.get_by_text(outcome)).to_be_visible()

        server.stage.expert_report = lambda: ExpertReport(hits=3, misses=1)
        server.model.placement = replace(server.model.placement, stages=(first, second))
        server.stage.reported_health = (StageHealth(True, 1), StageHealth(True, 1))
        expect(page.get_by_label("Message")).to_be_focused()
        server.says("</think>*", "wide" * 100, "*")
        answer = ask(page, "Hi")
        expect(answer).to_contain_text("404 tokens")
        expect(answer.locator("em")).to_have_text("wide" * 100)
        local, remote = page.locator(".node").first, page.locator(".node").last
        for text in ("embedding, 0\N{EN DASH}19", "20 GiB of 24 GiB", "1,120 hot, 4,000 cold"):
            expect(local).to_contain_text(text)
        expect(remote.get_by_role("heading")).to_have_text(MARKUP)
        expect(remote.locator(".held")).to_have_count(23)
        expect(page.get_by_text("75.0%")).to_be_visible()
        expect(page.locator(".plot.decode")).to_contain_text(re.compile("peak [1-9]"))

        expect(page.locator("#cache")).to_contain_text("Prompt tokens reused0 of ")

        expect(page.locator(".lost")).to_have_count(0)
        server.stage.reported_health = (StageHealth(True, 1), StageHealth(False, 1))
        expect(remote).to_contain_text("Lost. Start a worker")
        expect(page.locator(".lost")).to_have_count(1)

        page.set_viewport_size({"width": 340, "height": 700})
        overflows = "(boxes) => boxes.filter((box) => box.scrollWidth > box.clientWidth).length"
        assert page.locator("html, main, aside, #transcript").evaluate_all(overflows) == 0


def test_formulas_paths_and_code_keep_their_characters_and_can_be_copied(page, server):
    code = "def f(*a):\n    return '\\n'"
    plain = "Open C:\\logs\\*.txt or \\\\nas\\_old, for 2*a*b:\n    indented"
    text = f"{plain}\n\n\\[ \\frac{{a*b}}{{c}} \\]\n\n| a |\n|--:|\n\n```py\n{code}\n```\n"
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.goto(server.url)
    server.says("</think>", text)
    answer = finished(ask(page, "Hi"))
    assert answer.locator(".markdown p").first.inner_text() == plain
    assert answer.locator("pre").inner_text() == code
    above, below = (centre(part) for part in answer.locator("mfrac > *").all())
    assert above[1] < below[1]  # which shows that the browser takes it for MathML

    button(page, "Copy code").click()
    expect(button(page, "Copy code")).to_have_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == code

    # As on a page that another machine serves without TLS.
    page.evaluate("navigator.clipboard.writeText = undefined")
    button(page, "Copy answer").click()
    expect(button(page, "Copy answer")).to_have_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == text


def test_markdown_shows_while_it_streams_and_settled_blocks_are_not_sent_again(page, server):
    parsed = bodies(page, "/page/markdown")
    page.goto(server.url)
    with Pause() as pause:
        server.says("</think>**first**\n\n```\na\n  bc", pause, "d\n```\n\n- *last*")
        answer = ask(page, "Hi")
        expect(answer.locator("strong")).to_have_text("first")
        expect(answer.locator("pre")).to_contain_text("a b")
    assert finished(answer).locator("pre").inner_text() == "a\n  bcd"
    assert answer.locator(".markdown").text_content() == "firstCopya\n  bcdlast"
    assert parsed[-1]["text"].startswith(("```", "- "))


@pytest.mark.long
def test_one_long_block_costs_linear_work(page, server):
    parsed = bodies(page, "/page/markdown")
    page.goto(server.url)
    # Without the pause between requests, as if the model were very slow.
    grow = """async (line) => {
        const later = setTimeout;
        window.setTimeout = (call) => later(call);
        const { Markdown } = await import("./static/markdown.js");
        const markdown = new Markdown();
        markdown.append("```\\n");
        for (let lines = 0; lines < 400; lines += 1) {
            markdown.append(line);
            await (await fetch("health")).text();
        }
        await markdown.finish();
        return markdown.node.querySelector("pre").textContent;
    }"""
    line = "x" * 249 + "\n"
    assert page.evaluate(grow, line).strip() == (line * 400).strip()
    assert sum(len(body["text"]) for body in parsed) < 12 * len(line * 400)


def test_an_answer_that_cannot_be_parsed_stays_as_text(page, server):
    page.route("**/page/markdown", lambda route: route.abort())
    page.goto(server.url)
    server.says("</think>**a**\n  b")
    assert finished(ask(page, "Hi")).locator(".markdown").inner_text() == "**a**\n  b"


@pytest.mark.parametrize("first", ["Send", "Stop"])
def test_a_double_click_counts_once(page, server, first):
    sent = bodies(page, "/chat/completions")
    page.goto(server.url)
    with Pause() as pause:
        server.says("Let me see.", pause, "</think>Done")
        if first == "Stop":
            expect(ask(page, "Hi")).to_contain_text("Let me")
        page.get_by_label("Message").fill("Next")
        page.mouse.move(*centre(button(page, first)))
        for count in (1, 2):
            page.mouse.down(click_count=count)
            page.mouse.up(click_count=count)
            expect(button(page, first)).to_be_hidden()
    answer = finished(page.locator(".answer"))
    expect(answer).to_contain_text("Stopped" if first == "Stop" else "Done")
    expect(page.get_by_label("Message")).to_have_value("Next" if first == "Stop" else "")
    expect(page.get_by_label("Message")).to_be_focused()
    assert len(sent) == 1


def test_a_double_tap_counts_once_where_the_browser_counts_no_taps(page, server):
    page.goto(server.url)
    with Pause() as pause:
        server.says("Let me see.", pause, "</think>Done")
        page.get_by_label("Message").fill("Hi")
        page.evaluate("""() => {
            const tap = () => new PointerEvent(
                "click", { bubbles: true, cancelable: true, detail: 1, pointerType: "touch" });
            const [first, second] = [tap(), tap()];
            document.getElementById("send").dispatchEvent(first);
            document.getElementById("stop").dispatchEvent(second);
        }""")
    expect(finished(page.locator(".answer"))).to_contain_text("Done")


def test_the_history_has_exactly_the_questions_on_screen(page, server):
    page.goto(server.url)
    with Pause() as pause:
        server.says("Let me see.", pause, "x" * 500)
        answer = ask(page, "First")
        expect(answer).to_contain_text("Let me")
        button(page, "Stop").click()
        expect(finished(answer)).to_contain_text("Stopped")
    expect(page.get_by_label("Message")).to_have_value("")

    refused = "Long " * 5000
    expect(ask(page, refused).locator(".error")).to_contain_text("context")
    expect(page.get_by_label("Message")).to_have_value(refused)

    server.says("</think>ok")
    finished(ask(page, "Second"))
    expect(page.locator(".question")).to_have_text(["First", "Second"])
    assert re.findall("First|Long|Second", server.last_prompt) == ["First", "Second"]


def test_settings_reach_the_model_and_empty_ones_are_not_sent(page, server):
    sent = bodies(page, "/chat/completions")
    page.goto(server.url)
    server.says("</think>", "x" * 50)
    finished(ask(page, "Hi"))
    assert not {"reasoning_effort", "temperature", "max_tokens"} & sent[0].keys()

    button(page, "Settings").click()
    page.get_by_label("System prompt").fill("Be brief.")
    page.get_by_label("Effort").select_option("max")
    page.get_by_label("Temperature").fill("0.25")
    page.get_by_label("Length limit").fill("0")
    button(page, "Settings").click()
    ask(page, "Again")
    expect(page.get_by_label("Length limit")).to_be_focused()
    page.get_by_label("Length limit").fill("7")
    expect(ask(page, "Again")).to_contain_text("7 tokens, cut off at the length limit")
    assert sent[1]["reasoning_effort"] == "max"
    assert server.last_prompt.index("Be brief.") < server.last_prompt.index("Hi<")
    assert server.last.sampling.temperature == 0.25


def test_a_server_that_is_gone_gets_advice_and_the_question_is_kept(page):
    with scripted_server() as server:
        page.goto(server.url)
        expect(page.get_by_role("status")).to_have_text("Ready")
    expect(ask(page, "Hi").locator(".error")).to_contain_text(ADVICE)
    expect(page.get_by_role("alert")).to_contain_text(ADVICE)
    expect(page.get_by_label("Message")).to_have_value("Hi")


def test_an_answer_that_breaks_off_gets_advice_and_is_kept(page, server):
    event = 'data: {"choices": [{"delta": {"content": "*Half*"}}]}\n\n'
    page.route("**/chat/completions", lambda route: route.fulfill(body=event))
    page.goto(server.url)
    answer = finished(ask(page, "Hi"))
    expect(answer.locator(".error")).to_contain_text(f"ended before the answer did. {ADVICE}")
    expect(answer.locator("em")).to_have_text("Half")


@pytest.mark.parametrize("page", [PHONE], indirect=True, ids=["phone"])
def test_a_phone_keeps_the_focus_in_the_box_and_the_end_in_view(page, server):
    page.goto(server.url)
    box = page.get_by_label("Message")
    with Pause() as pause:
        wide = f"\\[{'a+' * 60}b\\]\n\n```\n{'c' * 200}\n```\n\n"
        server.says("</think>", wide, "# a\n\n" * 40, "Middle\n\n..", pause, "\n\n# b" * 40)
        box.fill("Hi")
        button(page, "Send").tap()
        expect(page.get_by_text("Middle")).to_be_in_viewport()
        expect(box).to_be_focused()
    ending = finished(page.locator(".answer")).locator(".ending")
    expect(ending).to_be_in_viewport(ratio=1)
    page.set_viewport_size({"width": 360, "height": 340})  # as when the keyboard opens
    expect(ending).to_be_in_viewport(ratio=1)
    expect(button(page, "Send")).to_be_in_viewport(ratio=1)
    assert page.get_by_role("log").evaluate("(log) => log.scrollWidth <= log.clientWidth")


def test_a_reader_who_scrolls_up_is_left_there(page, server):
    page.goto(server.url)
    with Pause() as pause:
        server.says("</think>", "# a\n\n" * 40, "Middle\n\n..", pause, "\n\n# b" * 40)
        answer = ask(page, "Hi")
        expect(answer.get_by_role("heading")).to_have_count(40)
        expect(page.get_by_text("Middle")).to_be_in_viewport()
        page.get_by_role("log").hover()
        page.mouse.wheel(0, -10_000)
        expect(page.locator(".question")).to_be_in_viewport()
    expect(finished(answer).locator(".ending")).not_to_be_in_viewport()
    expect(page.locator(".question")).to_be_in_viewport()


def test_a_load_shows_its_progress(page):
    server = Server(Settings(), on_loopback=True)
    with listen("127.0.0.1", 0) as listener, scripted_model(small_vocabulary())[0] as model:
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            page.goto(url_of(listener))
            bar = page.get_by_role("progressbar")
            expect(page.get_by_role("status")).to_have_text("Loading")
            expect(bar).to_have_js_property("position", -1)
            expect(page.locator("#model")).to_be_empty()
            server.app.startup.report("Loading weights", 1, 4)
            expect(bar).to_have_js_property("position", 0.25)
            expect(page.get_by_role("alert")).to_contain_text("Loading weights: 25%")
            server.open(model)
            expect(page.get_by_role("status")).to_have_text("Ready")
            expect(bar).to_be_hidden()
        finally:
            server.should_exit = True
            thread.join()


@pytest.mark.faults
def test_a_lost_worker_is_marked_until_it_is_replaced(page, tmp_path):
    with closing(Nodes(tmp_path)) as nodes:
        worker = nodes.worker("demo", "3:output")
        server = nodes.server("demo", "0:2", "--ctx", 1024)
        page.goto(server.says(r"Serving .* at (http://\S+)"))
        expect(page.locator(".node")).to_have_count(2)
        expect(page.locator(".lost")).to_have_count(0)
        worker.kill()
        expect(page.locator(".lost")).to_contain_text(re.compile("Lost.*3\N{EN DASH}5, head"))
        nodes.worker("demo", "3:output")
        expect(page.locator(".lost")).to_have_count(0)

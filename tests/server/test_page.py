"""The page at /, in a real browser."""

import json
import re
import shutil
from contextlib import closing

import pytest
from playwright.sync_api import expect, sync_playwright
from support.models import REAL_MODEL
from support.scripted import FAILS, say
from support.servers import CHAT, COMPLETE, serving, until, user

from forerun.server.auth import authenticate
from forerun.server.errors import ApiError
from forerun.server.origins import allowed_origins

BROWSERS = {"chromium": ["chromium", "google-chrome"], "firefox": ["firefox-esr", "firefox"]}
MARKDOWN = """## Title
Some **bold *and* slanted** words, `a<b`, snake_case_name, 2 * 3 * 4 and ~~less~~.

1. one
   - inner

2. two

> quoted

| a | b |
|---|--:|
| 1 | 2 |

```html
<b>*as it is*</b>

```
---
Done."""
AS_HTML = (
    "<h4>Title</h4><p>Some <strong>bold <em>and</em> slanted</strong> words, <code>a&lt;b</code>, snake_case_name, "
    "2 * 3 * 4 and <s>less</s>.</p><ol><li><p>one</p><ul><li><p>inner</p></li></ul></li><li><p>two</p></li></ol>"
    '<blockquote><p>quoted</p></blockquote><table><thead><tr><th>a</th><th class="right">b</th></tr></thead><tbody><tr>'
    '<td>1</td><td class="right">2</td></tr></tbody></table><div class="code"><button class="copy" type="button">Copy'
    "</button><pre><code>&lt;b&gt;*as it is*&lt;/b&gt;\n</code></pre></div><hr><p>Done.</p>"
)
DRAW = """async ([text, size]) => {
    const markdown = new (await import("./page/markdown.js")).GrowingMarkdown();
    for (let at = 0; at < text.length; at += size) markdown.append(text.slice(at, at + size));
    return [markdown.node.innerHTML, markdown.node.textContent];
}"""
# Keeps the bodies that the page sends, and lets `change` add to them. Firefox shows a test no request's body.
WATCH = """{
    const send = fetch;
    [window.sent, window.change] = [[], () => ({})];
    window.fetch = async (path, options) => {
        if (!options.body) return send(path, options);
        const body = JSON.parse(options.body);
        sent.push(body);
        return send(path, { ...options, body: JSON.stringify({ ...body, ...(await change(body)) }) });
    };
}"""
ENDLESS = {"ignore_eos": True, "max_tokens": -1, "temperature": 1}
PHONE = {"viewport": {"width": 340, "height": 640}, "is_mobile": True, "has_touch": True, "color_scheme": "dark"}
only_chromium = pytest.mark.parametrize("browser", ["chromium"], indirect=True)  # Firefox cannot play a phone
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module", params=BROWSERS)
def browser(request):
    if not (program := next(filter(None, map(shutil.which, BROWSERS[request.param])), None)):
        pytest.skip(f"{request.param} is not installed")
    with sync_playwright() as playwright:
        if request.param == "chromium":
            yield playwright.chromium.launch(executable_path=program, args=["--disable-quic", "--no-proxy-server"])
        else:  # the channel is for a Firefox as Mozilla makes it
            offline = {"network.dns.disabled": True, "network.proxy.type": 0}
            yield playwright.firefox.launch(channel="moz-firefox", executable_path=program, firefox_user_prefs=offline)


@pytest.fixture
def visit(browser):
    """Opens a server's page. The test fails if that page has an error, or asks for anything but its own routes."""
    problems, contexts = [], []

    def open_page(server, key=None, **device):
        contexts.append(browser.new_context(**device))
        page, url = contexts[-1].new_page(), f"http://127.0.0.1:{server.port}/"
        own = re.compile(re.escape(url) + r"(page/[\w-]+\.\w+|v1/models|v1/chat/completions)?")
        page.on("request", lambda request: own.fullmatch(request.url) or problems.append(request.url))
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda message: "Policy" in message.text and problems.append(message.text))
        page.add_init_script(WATCH)
        page.goto(url)
        if key:
            expect(page.get_by_text("needs an API key")).to_be_visible()
            page.keyboard.type(f"{key}\n")
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert not problems


def ask(page, text):
    expect(page.locator("#model")).not_to_be_empty()
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")


def change(page, fields, where="true"):
    page.evaluate(f"(fields) => {{ window.change = (body) => ({where} ? fields : {{}}); }}", fields)


def answered(page, count=1):
    expect(page.locator(".speed", has_text="tokens/s")).to_have_count(count)
    expect(page.get_by_role("button", name="Send")).to_be_visible()


def test_a_key_markdown_and_a_folded_thought(visit, puppet):
    page = visit(puppet, key="wrong")
    expect(page.get_by_text("That key is wrong")).to_be_visible()
    page.keyboard.type("ann\n")
    ask(page, say(f"<think>\nLet me see\n</think>\n\n{MARKDOWN}"))
    answered(page)
    assert page.locator(".text").inner_html() == AS_HTML
    expect(page.get_by_text("Let me see")).to_be_hidden()
    page.get_by_text("Thought").press("Enter")
    expect(page.get_by_text("Let me see")).to_be_visible()
    page.get_by_label("Colour by drafter").check()
    page.get_by_label("Message", exact=True).fill("a draft")
    page.get_by_role("button", name="Settings").click()
    page.get_by_label("Temperature").fill("0.3")
    page.reload()
    expect(page.locator("#model")).to_have_text("puppet")
    expect(page.get_by_label("Message", exact=True)).to_have_value("a draft")
    expect(page.get_by_label("Temperature")).to_have_value("0.3")
    expect(page.get_by_label("Colour by drafter")).to_be_checked()


def test_markdown_is_the_same_however_it_arrives_and_odd_text_ends(visit, small):
    page = visit(small)
    for text in MARKDOWN, MARKDOWN.replace("\n", "\r\n"):
        assert [page.evaluate(DRAW, [text, size])[0] for size in (1, 2, 7, 50)] == [AS_HTML] * 4
    for piece in "> ", "- ", "**a ", "`a ``", "[", "[a](", "_a ", "|-", " ", "1. x\n", "$a ", "\\(":
        assert page.evaluate(DRAW, [piece * 20_000 + "end", 10**6])[1].count("end") == 1


def test_maths_and_code_stay_as_they_are_written(visit, small):
    page, block = visit(small), "$$\na_1 * b_2\n- c\n+ d\n$$"
    for text in (
        "2**3 + 4**2",
        "(a+b)*(c+d)*(e+f)",
        "__init__ of x**-1 * y**-1",
        r"\(a_1 *b* c_2\) or $*x* \{y\}$",
        block,
    ):
        assert [page.evaluate(DRAW, [text, size])[1] for size in (1, 99)] == [text] * 2
    assert "<code>x = *a*</code>" in page.evaluate(DRAW, ["So:\n\n    x = *a*", 3])[0]
    assert "<strong>or</strong>" in page.evaluate(DRAW, ["$5 **or** $6", 3])[0]
    assert page.evaluate(DRAW, ["[a](b%20é) ![c](d) [e](e)", 3])[1] == "a (b%20é) c (d) e"


def test_a_selection_outlasts_the_text_that_follows(visit, small):
    select = """async () => {
        const markdown = new (await import("./page/markdown.js")).GrowingMarkdown();
        turns.append(markdown.node);
        markdown.append("One\\n\\n```\\nsome co");
        const [first, code] = ["p", "code"].map((tag) => markdown.node.querySelector(tag).firstChild);
        getSelection().setBaseAndExtent(first, 1, code, 4);
        for (const piece of ["de\\nmore", "\\n```\\n\\nTwo", "\\n\\nThree"]) markdown.append(piece);
        return getSelection().getRangeAt(0).toString();
    }"""
    assert visit(small).evaluate(select) == "neCopysome"


def test_code_and_the_raw_text_are_copied_by_keyboard(visit, puppet):
    page, text = visit(puppet, key="ann"), "**So**:\n\n```\nif a:\n    b\n```"
    ask(page, say(text))
    answered(page)
    message = page.get_by_label("Message", exact=True)
    for place, copied in enumerate(["if a:\n    b", text]):
        page.get_by_role("button", name=re.compile("^Cop")).nth(place).press("Enter")
        message.fill("")
        message.press("Control+v")
        expect(message).to_have_value(copied)
    page.get_by_role("button", name="Raw text").press("Enter")
    assert page.locator(".tokens").text_content() == text


def test_the_model_s_text_is_never_markup_and_loads_nothing(visit, puppet):
    own = f"http://127.0.0.1:{puppet.port}/leak"
    text = f"<img src={own} onerror=alert(1)><script>alert(1)</script> ![a]({own}) [b](javascript:alert) <{own}>"
    page = visit(puppet, key="ann")
    ask(page, f"{text} {say(f'<think>{text}</think>{text}')}")
    answered(page)
    for _ in range(2):
        assert not page.locator("main :is(img, script, a, [href], [src], [onerror])").count()
        expect(page.locator(".answer")).to_contain_text(f"<img src={own} onerror=alert(1)><script>alert(1)</script>")
        page.get_by_label("Colour by drafter").click()
    blank = page.context.new_page()  # which may have errors
    blank.goto(page.url)
    with pytest.raises(Exception, match=r"TrustedHTML|blocked by CSP"):
        blank.evaluate("document.body.innerHTML = '<b>'")


def test_colours_and_a_comparison_by_keyboard_alone(visit, real):
    page = visit(real)
    expect(page.locator("#model")).to_have_text(REAL_MODEL)
    for key in ["Shift+Tab"] * 3 + ["Enter", "Tab", "Tab", "Control+a", "1", "Tab", "Control+a", "4", "0", "Enter"]:
        page.keyboard.press(key)
    expect(page.get_by_label("Message", exact=True)).to_be_focused()
    for key in ["Shift+Tab"] * 4 + ["Space", "Shift+Tab", "Space"] + ["Tab"] * 5:
        page.keyboard.press(key)
    page.keyboard.type("Repeat this three times: the quick brown fox jumps over the lazy dog.\n")
    expect(page.locator(".verdict")).to_contain_text(re.compile(r"The same tokens, and .* \d\.\d\d s against"))
    bodies = page.evaluate("JSON.parse(JSON.stringify(sent))")
    assert bodies[0] == bodies[1] | {"draft": False}
    assert (bodies[1]["temperature"], bodies[1]["max_tokens"]) == (1, 40)
    plain, drafted = page.locator(".tokens").all()
    assert (
        plain.text_content()
        == drafted.text_content()
        == real.chat(bodies[1]["messages"], temperature=1, seed=bodies[1]["seed"], max_tokens=40)
        .choices[0]
        .message.content
    )
    assert plain.bounding_box()["y"] == drafted.bounding_box()["y"]
    counts = re.findall(r"(\d+) [a-z]", page.locator(".legend").last.text_content())
    expect(page.locator(".speed").last).to_contain_text(f"{sum(map(int, counts))} tokens in")
    colours = "spans => new Set(spans.map(span => getComputedStyle(span).backgroundColor)).size"
    assert plain.locator("span").evaluate_all(colours) == 1 < drafted.locator("span").evaluate_all(colours)


def test_a_comparison_that_differs_says_so(visit, puppet):
    page = visit(puppet, key="ann")
    change(page, {"messages": user(say("No"))}, "body.draft !== false")
    page.get_by_label("Compare with drafting off").check()
    ask(page, say("Yes"))
    expect(page.locator(".verdict")).to_contain_text("The tokens differ")


@pytest.mark.parametrize(
    "stop", [lambda page: page.keyboard.press("Escape"), lambda page: page.get_by_text("Stop", exact=True).click()]
)
def test_an_answer_streams_and_stop_ends_the_work(visit, small, stop):
    page = visit(small)
    change(page, ENDLESS)
    ask(page, "hi")
    expect(page.locator(".text")).not_to_be_empty()
    assert not small.idle
    stop(page)
    expect(page.get_by_text("Stopped.")).to_be_visible()
    until(lambda: small.idle)


def test_a_conversation_goes_on_after_an_error_and_no_text_is_lost(visit, puppet):
    page = visit(puppet, key="ann")
    ask(page, "one")
    answered(page)
    ask(page, say(FAILS))
    expect(page.locator("#problem")).to_contain_text("The server says")
    expect(page.get_by_label("Message", exact=True)).to_have_value(say(FAILS))
    ask(page, "two")
    answered(page, 2)
    page.get_by_text("New chat").click()
    ask(page, "three")
    answered(page)
    texts = [[message["content"] for message in body["messages"]] for body in page.evaluate("sent")]
    assert texts[2:] == [["one", "Hi", "two"], ["three"]]


def test_a_comparison_with_nothing_drafted_says_so_and_the_view_follows_both(visit, puppet):
    page = visit(puppet, key="ann", viewport={"width": 1200, "height": 400})
    page.evaluate("() => { change = (body) => body.draft ?? new Promise((resolve) => (window.release = resolve)); }")
    page.get_by_label("Compare with drafting off").check()
    ask(page, say("a\n\n" * 60))
    expect(page.locator(".speed").first).to_contain_text("tokens/s")
    expect(page.get_by_text("Drafting on")).to_be_in_viewport()
    page.evaluate("release({ draft: false })")
    expect(page.locator(".verdict")).to_contain_text("Nothing was drafted")
    expect(page.locator(".verdict")).to_be_in_viewport()


def test_a_double_click_neither_stops_nor_sends(visit, small):
    page = visit(small)
    change(page, ENDLESS)
    expect(page.locator("#model")).not_to_be_empty()
    (message := page.get_by_label("Message", exact=True)).fill("hi")
    page.get_by_role("button", name="Send").dblclick(delay=30)
    expect(page.locator(".text")).not_to_be_empty()
    message.fill("later")
    page.wait_for_timeout(600)  # or it would be a third click
    page.get_by_role("button", name="Stop").dblclick(delay=30)
    expect(page.get_by_text("Stopped.")).to_be_visible()
    expect(message).to_have_value("later")


def test_a_full_context_says_so_and_the_older_half_can_be_forgotten(visit, puppet):
    page = visit(puppet, key="ann")

    def paste(text):
        expect(page.locator("#model")).not_to_be_empty()
        page.evaluate("(text) => { composer.prompt.value = text; composer.requestSubmit(); }", text)

    for count in 1, 2:
        paste("x" * 14_000)
        answered(page, count)
    paste("y" * 3000)
    expect(page.locator("#problem")).to_contain_text("more than the model can read")
    page.get_by_role("button", name="Forget the older half").click()
    answered(page, 3)
    expect(page.get_by_text("no longer sees this turn")).to_have_count(1)


def test_a_choice_of_model_and_a_server_that_dies_and_returns_with_another(visit, tmp_path, roomy, tiny):
    with serving(tmp_path, roomy, tiny, "--threads", 1) as server:
        page = visit(server)
        change(page, brief := {"max_tokens": 5, "ignore_eos": True})
        page.get_by_label("Model").select_option(tiny.name)
        ask(page, "one")
        answered(page)
        page.get_by_label("Model").select_option(roomy.name)
        change(page, ENDLESS)
        ask(page, "two")
        expect(page.locator(".text").nth(1)).not_to_be_empty()
        server.process.kill()
        expect(page.get_by_text("The answer broke off")).to_be_visible()
        expect(page.locator("#problem")).to_contain_text("cannot be reached")
        page.get_by_role("button", name="Retry", exact=True).click()
        expect(page.locator("#problem")).to_contain_text("cannot be reached")
        expect(page.locator(".text").nth(1)).not_to_be_empty()
    with serving(tmp_path, tiny, "--alias", "new", "--port", server.port, "--threads", 1):
        change(page, brief)
        page.get_by_role("button", name="Retry", exact=True).click()
        answered(page, 2)
    expect(page.locator("#problem")).to_contain_text(f"no longer has {roomy.name}, so new answers")
    asked = [(body["model"], len(body["messages"])) for body in page.evaluate("sent")]
    assert asked == [(tiny.name, 1), (roomy.name, 3), ("new", 3)]


@only_chromium
def test_on_a_phone_in_the_dark(visit, puppet):
    page = visit(puppet, key="ann", **PHONE)
    expect(page.locator("#model")).not_to_be_empty()
    assert page.locator("header").bounding_box()["height"] < 64
    page.get_by_role("button", name="Settings").tap()
    page.get_by_label("Compare with drafting off").tap()
    page.get_by_role("button", name="Done").tap()
    (message := page.get_by_label("Message", exact=True)).fill(text := say(f"{'w' * 90}\n```\n{'x' * 90}\n```"))
    message.press("Enter")
    expect(message).to_have_value(f"{text}\n")
    page.get_by_role("button", name="Send").tap()
    expect(page.locator(".verdict")).to_be_in_viewport()
    expect(page.get_by_role("button", name="Send")).to_be_in_viewport(ratio=1)
    assert page.evaluate("[document.documentElement, scroller].map(node => node.scrollWidth)") == [340, 340]
    back, ink = (page.evaluate(f"getComputedStyle(document.body).{name}") for name in ("backgroundColor", "color"))
    assert max(map(int, re.findall(r"\d+", back))) < 50 < 200 < min(map(int, re.findall(r"\d+", ink)))


def test_only_a_browser_gets_the_page_and_only_its_files(puppet):
    status, headers, body = puppet.exchange("/", Accept="text/html,*/*", Authorization="")
    assert (status, body[:9], headers["Vary"].startswith("Accept")) == (200, b"<!doctype", True)
    assert re.fullmatch(r"default-src 'none'(; [a-z-]+ '(self|none|script)')+", headers["Content-Security-Policy"])
    assert puppet.exchange("/", Accept="*/*")[2] == {"status": "ok"}
    assert [puppet.ask(f"/page/{name}")[0] for name in ("chat.js", "__init__.py", "..%2Fapp.py")] == [200, 404, 404]


def test_the_page_may_call_from_an_ip_address_and_not_from_a_name_that_could_be_rebound():
    def allowed(origin, host):
        try:
            return authenticate({"origin": origin, "host": host}, (), allowed_origins([])) is None
        except ApiError:
            return False

    assert allowed("http://192.168.1.5:8000", "192.168.1.5:8000")
    assert not allowed("http://192.168.1.6:8000", "192.168.1.5:8000")
    assert not allowed("http://example.com:8000", "example.com:8000")


def test_token_sources_go_only_to_a_request_that_asks(real):
    body = {"messages": user("Repeat this: one two three four five six"), "max_tokens": 24, "temperature": 0}
    assert "token_sources" not in real.ask(CHAT, body)[1] + real.ask(CHAT, body | {"stream": True})[1]
    reply = real.exchange(CHAT, body | {"token_sources": True})[2]
    sources = reply["choices"][0]["token_sources"]
    assert len(sources) - sources.count("model") >= reply["timings"]["draft_n_accepted"] - 1 > 0
    lines = real.ask(CHAT, body | {"token_sources": True, "stream": True})[1].split("\n\n")[: len(sources)]
    assert all(len(json.loads(line[6:])["choices"][0]["token_sources"]) == 1 for line in lines)
    assert len({len(line) % 32 for line in lines}) == 1


def test_an_interval_gathers_tokens_and_loses_none(small):
    def parts(interval):
        body = {"prompt": "a", "max_tokens": 10, "seed": 1, "ignore_eos": True, "stream": True, "token_sources": True}
        with closing(small.send(COMPLETE, body | {"stream_options": {"interval_ms": interval}})) as connection:
            return [part.count(b"token_sources") for part in iter(connection.getresponse().read1, b"")]

    assert sum(parts(0)) == sum(gathered := parts(10_000)) == 10
    assert len(list(filter(None, gathered))) <= 2  # the first token, and then the others

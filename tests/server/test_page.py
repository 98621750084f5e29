"""The page, in Chromium."""

import shutil
from contextlib import contextmanager

import numpy as np
import pytest
from support.serving import PATIENCE, scripted_server, serving, wait_for
from support.vision import SeeingModel, picture

from headrace import LLM
from headrace.sizes import MIB, parse_size

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")

MARKUP = '<img src=x onerror="window.broken = 1"><script>window.broken = 1</script>'
ARITHMETIC = r"2 * 3 * 4 = 2*3*4, (a+b)*c*d, x**2 + y**2, __init__ and \(x\)"
REPLY = f"""Let me <b>think</b>.
</think>

# Title
Some **bold**, *slanted* and `<code>` text in snake_case_name. {MARKUP}
[bad](javascript:window.broken=1) [near](/metrics) ![picture](http://localhost/picture.png)

{ARITHMETIC}

1. one
   - inner
2. two

```html
{MARKUP}
```

| {"Kilowatts | " * 20}
|{"--:|" * 20}
| {"1 | " * 19} 2 |"""


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@contextmanager
def opened(browser, server):
    context = browser.new_context(permissions=["clipboard-read"])
    page = context.new_page()
    page.set_default_timeout(PATIENCE * 1000)
    requested, errors = [], []
    page.on("request", lambda request: requested.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.goto(server.url)
    yield page
    context.close()
    assert errors == [] and all(url.startswith(server.url) for url in requested)


def ask(page, text):
    page.get_by_role("textbox", name="Message").click()
    page.keyboard.insert_text(text)
    page.keyboard.press("Enter")


def press(page, name):
    page.get_by_role("button", name=name, exact=True).last.click()


def ended(page):
    """Wait for the reply's end, and return every question and answer on screen."""
    page.locator("#messages section:last-child").get_by_text("Regenerate").wait_for()
    return page.locator(".user, .answer").all_inner_texts()


def answered(page, server, question, answer):
    server.say(f"</think>\n\n{answer}")
    ask(page, question)
    return ended(page)


def test_a_reply_is_markdown_whose_markup_and_arithmetic_stay_text(browser, server):
    with opened(browser, server) as page:
        server.say(REPLY)
        ask(page, MARKUP)
        question, text = ended(page)
        assert question == MARKUP and MARKUP in text and ARITHMETIC in text
        answer = page.locator(".answer")
        expected = {"h1": "Title", "strong": "bold", "em": "slanted", "ol ul li": "inner"}
        expected |= {"p code": "<code>", "pre": MARKUP, "a[href]": "picture"}
        expected |= {"td[align=right]:last-child": "2", ".hljs-attr >> nth=0": "src"}
        assert {tag: answer.locator(tag).inner_text().strip() for tag in expected} == expected
        assert page.locator("#messages").locator("img, script, b").count() == 0
        assert page.evaluate("window.broken") is None

        scrolls = "node => node.scrollWidth > node.clientWidth"
        assert page.locator(".scrolls").evaluate(scrolls)
        assert not page.locator("#messages").evaluate(scrolls)

        for name, copied in {"Copy code": MARKUP, "Copy reply": REPLY.split("\n\n", 1)[1]}.items():
            press(page, name)
            assert page.evaluate("navigator.clipboard.readText()") == copied

        thought = page.get_by_text("Let me <b>think</b>.")
        assert not thought.is_visible()
        page.get_by_text("Reasoning").click()
        assert thought.is_visible()


def test_chats_and_their_settings_are_kept_listed_and_deleted(browser, server):
    with opened(browser, server) as page:
        press(page, "Settings")
        page.get_by_label("System prompt").fill("Be brief.")
        page.get_by_label("Temperature").fill("0.25")
        answered(page, server, "First", "One")
        press(page, "New chat")
        page.get_by_label("System prompt").fill("")
        assert answered(page, server, "Second", "Two") == ["Second", "Two"]
        assert "Be brief." not in server.prompt

        other_tab = page.context.new_page()
        other_tab.goto(page.url)
        assert ended(other_tab) == ["Second", "Two"]
        answered(page, server, "Third", "Three")
        other_tab.get_by_text("Three").wait_for()
        other_tab.close()

        page.reload()
        assert ended(page) == ["Second", "Two", "Third", "Three"]
        press(page, "First")
        page.get_by_label("Think first").uncheck()
        server.say("Four")
        ask(page, "More")
        assert ended(page) == ["First", "One", "More", "Four"]
        assert "Be brief." in server.prompt and server.prompt.endswith("</think>\n\n")
        assert server.engine.requests[-1].sampling.temperature == 0.25

        page.on("dialog", lambda dialog: dialog.accept())
        press(page, "Delete Second")
        page.reload()
        ended(page)
        assert page.locator("#chats button:first-child").all_inner_texts() == ["First"]


def test_regenerating_replaces_a_reply_and_editing_an_earlier_turn_branches(browser, server):
    with opened(browser, server) as page:
        answered(page, server, "Apples", "Red")
        answered(page, server, "Plums", "Blue")
        server.say("</think>\n\nPurple")
        press(page, "Regenerate")
        assert ended(page) == ["Apples", "Red", "Plums", "Purple"] and "Blue" not in server.prompt
        page.get_by_role("button", name="Edit").first.click()
        page.get_by_label("Your question").fill("Figs")
        press(page, "Ask again")
        assert ended(page) == ["Figs", "Purple"] and "Apples" not in server.prompt
        press(page, "Apples")
        assert ended(page) == ["Apples", "Red", "Plums", "Purple"]


@pytest.mark.parametrize("opening", ["", "</think>\n\n"], ids=["reasoning", "answer"])
def test_a_stopped_reply_is_cancelled_and_stays_in_the_history(browser, opening):
    with scripted_server(delay=0.02) as server, opened(browser, server) as page:
        server.say(opening + "word " * 700)
        ask(page, "Talk")
        page.get_by_text("word word").wait_for(state="attached")
        press(page, "Stop")
        server.wait_until_idle()
        assert server.engine.status().totals.generated_tokens < 700
        answered(page, server, "Go on", "Done")
        assert "Talk" in server.prompt and "word word" in server.prompt


def test_each_chat_asks_the_model_that_was_picked_for_it(browser, server):
    def asked(question):
        with page.expect_request("**/v1/chat/completions") as sent:
            answered(page, server, question, "Yes")
        return sent.value.post_data_json["model"]

    with opened(browser, server) as page:
        state = {"models": ["large", "small"], "thinks": False, "engine": None}
        page.route("**/ui/state*", lambda route: route.fulfill(json=state))
        page.get_by_label("Model", exact=True).select_option("small")
        assert asked("First") == "small"
        press(page, "New chat")
        page.get_by_label("Model", exact=True).select_option("large")
        assert asked("Second") == "large"
        press(page, "First")
        assert asked("Third") == "small"


def test_the_thinking_box_starts_as_the_server_does_and_overrides_it(browser):
    with scripted_server(settings={"thinking": False}) as server, opened(browser, server) as page:
        page.get_by_text("Ready").wait_for()
        assert not page.get_by_label("Think first").is_checked()
        page.get_by_label("Think first").check()
        answered(page, server, "Hello", "Hi")
        assert server.prompt.endswith("<think>\n")


def test_a_long_chat_goes_on_without_its_oldest_turns_and_says_so(browser):
    with scripted_server(context=512) as server, opened(browser, server) as page:
        answered(page, server, "Oldest " + "x" * 250, "One")
        assert answered(page, server, "Newest " + "y" * 250, "Two")[1::2] == ["One", "Two"]
        assert "Oldest" not in server.prompt and page.get_by_text("oldest 2 messages").is_visible()


def test_a_server_that_is_down_is_named_and_the_question_can_be_retried(browser, server):
    with opened(browser, server) as page:
        answered(page, server, "Hello", "Hi")
        page.context.set_offline(True)
        press(page, "Regenerate")
        page.get_by_text("The server cannot be reached").wait_for()
        ask(page, "Anyone there?")
        page.locator("section:nth-child(2)").get_by_text("cannot be reached").wait_for()
        page.context.set_offline(False)
        server.say("</think>\n\nYes")
        press(page, "Retry")
        assert ended(page) == ["Hello", "Hi", "Anyone there?", "Yes"]


def test_the_live_view_shows_the_speed_of_the_latest_prompt_without_its_cached_part(browser):
    with scripted_server(delay=0.01, chunk=8) as server, opened(browser, server) as page:
        server.post("/completion", prompt="a" * 1000, n_predict=1)
        timings = server.post("/completion", prompt="a" * 1200, n_predict=1).json()["timings"]
        assert timings["cache_n"] > 900
        shown = page.locator("#prefill")
        wait_for(lambda: shown.inner_text()[:1].isdigit())
        speed = pytest.approx(timings["prompt_per_second"], rel=0.5)
        wait_for(lambda: float(shown.inner_text().replace(",", "")) == speed)


def test_the_live_view_follows_the_memory_in_use(browser, server):
    def mebibytes():
        return parse_size(page.locator("#resident b").first.inner_text()) / MIB

    with opened(browser, server) as page:
        before = mebibytes()
        ballast = np.ones(400 * MIB, np.uint8)
        wait_for(lambda: mebibytes() > before + ballast.nbytes / MIB / 2)


def test_the_live_view_asks_until_the_key_is_right_and_maps_each_expert(browser):
    with scripted_server(settings={"api_keys": {"k"}}) as server, opened(browser, server) as page:
        tiers = {0: np.array([0, 1, 2, 2], np.uint8), 1: np.array([2, 1, 0, 2], np.uint8)}
        server.engine.runner.residency = lambda: tiers
        server.http.post("/v1/completions", json={"prompt": "a"}, headers={"x-api-key": "k"})
        for key, message in {"wrong": "key. Try again", "\u201ck\u201d": "curly quote"}.items():
            page.get_by_label("API key").fill(key)
            press(page, "Use key")
            page.get_by_text(message).wait_for()
        page.get_by_label("API key").fill("k")
        press(page, "Use key")
        page.get_by_label("Disk: 2 experts, RAM: 2 experts, GPU: 4 experts").wait_for()
        pixel = "(map, [x, y]) => map.getContext('2d').getImageData(x, y, 1, 1).data.join()"
        canvas = page.locator("#map")
        width, height = canvas.evaluate("map => [map.width / 4, map.height / 2]")
        cells = [[x * width + 2, y * height + 2] for y in range(2) for x in range(4)]
        colours = [canvas.evaluate(pixel, cell) for cell in cells]
        assert [colours.index(colour) for colour in colours] == [0, 1, 2, 2, 2, 1, 0, 2]


def test_an_attached_image_stays_with_its_question(browser, tmp_path):
    picture().save(path := tmp_path / "own.png")
    with (
        LLM(SeeingModel(tmp_path).gguf, device="cpu", threads=1, image_tokens=100) as llm,
        serving(llm._engine, llm._text, sampling={"max_tokens": 2}) as server,
        opened(browser, server) as page,
    ):
        with page.expect_file_chooser() as chooser:
            press(page, "Attach image")
        chooser.value.set_files([path, path])
        page.get_by_role("button", name="Remove own.png").nth(1).click()
        for question in "What?", "And?":
            ask(page, question)
            ended(page)
            read = page.locator("#messages .note").last.inner_text().split("after ")[1]
            assert 64 < int(read.split()[0]) < 2 * 64 + 32  # one image, and some text
        page.reload()
        ended(page)
        assert page.locator("img").count() == page.locator(".user img").count() == 1

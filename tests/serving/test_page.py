"""The page in a real browser. It writes the training log, so its faults would become wrong rewards."""

import json

import pytest
from playwright.sync_api import expect

from tests.support import toy
from tests.support.browser import browser_page
from tests.support.server import served

BROKEN = "My lamp arrived broken."


@pytest.fixture(scope="module")
def desk(support_run, tmp_path_factory):
    log = tmp_path_factory.mktemp("page") / "feedback.jsonl"
    with served(support_run / "models/tf", "--log", log) as client, browser_page() as page:
        page.goto(str(client.base_url))
        expect(page.locator(".offrl h2")).to_have_text(["tf"])
        yield page, log


class Chat:
    def __init__(self, page, log, opening=BROKEN):
        self.page, self._log = page, log
        self.reply, self.buttons = page.get_by_label("Agent"), page.locator(".offrl-lists button")
        log.write_text("")
        page.get_by_text("New chat").click()
        self.first = self.customer(opening)

    def customer(self, text):
        self.page.get_by_label("Customer").fill(text)
        with self.page.expect_response(
            lambda answer: (
                "suggest" in answer.url
                and text[:9] in json.dumps(answer.request.post_data_json or "", ensure_ascii=False)
            )
        ) as asked:
            self.page.keyboard.press("Enter")
        shown = [each["text"] for each in asked.value.json()["suggestions"]]
        expect(self.page.locator(".offrl-lists span")).to_have_text(shown)
        return shown

    def pick(self):
        self.buttons.first.click()
        return self.reply.input_value()

    def logged(self):
        expect(self.page.get_by_role("status")).to_have_text("Feedback stored.")
        return [json.loads(line) for line in self._log.read_text().splitlines()]

    def send(self):
        self.reply.press("Enter")
        return self.logged()


@pytest.fixture
def chat(desk):
    return Chat(*desk)


def used(rows):
    return [(row["suggestion"], row["edited"]) for row in rows if row["used"]]


def test_an_edited_suggestion_is_used_and_one_that_was_typed_over_is_not(chat, desk):
    text = chat.pick()
    chat.page.keyboard.type(" :)")
    assert used(chat.send()) == [(text, True)]
    chat = Chat(*desk)
    chat.pick()
    chat.reply.fill("Something else entirely")
    assert used(chat.send()) == []


def test_a_suggestion_is_still_used_after_a_second_customer_message(chat):
    text = chat.pick()
    chat.customer("Hello?")
    rows = chat.send()
    assert (used(rows), [row["suggestion"] for row in rows]) == ([(text, False)], chat.first)
    assert [message["content"] for message in rows[0]["context"]] == [BROKEN]


def test_a_pick_outlives_typing_before_it_and_being_deleted_and_undone(chat, desk):
    text = chat.pick()
    chat.reply.press("Home")
    chat.page.keyboard.type("Yes. ")
    rows = chat.send()
    assert (used(rows), rows[0]["sent_reply"], rows[0]["keystrokes"]) == ([(text, True)], f"Yes. {text}", 6)
    chat = Chat(*desk)
    chat.pick()
    for key in ("Control+a", "Backspace", "Control+z"):
        chat.reply.press(key)
    assert used(chat.send()) == [(text, False)]


def test_a_list_that_was_passed_over_is_logged_and_a_paste_saves_no_keystrokes(chat):
    chat.reply.press_sequentially("Sorry")
    chat.customer("Hello?")
    chat.reply.press("Control+a")
    chat.page.keyboard.insert_text("Pasted over it")
    rows = chat.send()
    assert ([row["suggestion"] for row in rows], rows[0]["keystrokes"]) == (chat.first, len("SorryPasted over it"))


def test_a_double_click_takes_the_suggestion_under_the_pointer(chat):
    chat.reply.fill("Could you g")
    expect(chat.page.locator(".offrl-offer")).to_be_visible()
    expect(chat.buttons.nth(1)).to_be_visible()
    wanted, place = chat.buttons.first.locator("span").text_content(), chat.buttons.first.bounding_box()
    chat.buttons.first.dblclick()
    assert (chat.reply.input_value(), chat.buttons.first.bounding_box()) == (wanted, place)


def test_a_draft_of_several_lines_and_its_pick_outlive_a_reload(chat):
    text = chat.pick()
    chat.reply.press("Shift+Enter")
    chat.page.keyboard.type("Sam")
    chat.page.reload()
    expect(chat.reply).to_have_value(f"{text}\nSam")
    rows = chat.send()
    assert (used(rows), rows[0]["sent_reply"]) == ([(text, True)], f"{text}\nSam")


def test_a_server_that_hangs_is_named_within_a_phones_screen_and_the_page_goes_on_when_it_returns(chat):
    chat.page.set_viewport_size({"width": 340, "height": 400})
    chat.page.route("**/suggest", lambda route: None)
    chat.page.get_by_label("Customer").fill("Hello?")
    chat.page.keyboard.press("Enter")
    status = chat.page.get_by_role("status")
    expect(status).to_contain_text("not answering")
    expect(status).to_be_in_viewport()
    chat.page.unroute_all(behavior="ignoreErrors")
    expect(status).to_be_empty()
    expect(chat.buttons.first).to_be_visible()


def test_a_completion_is_logged_beside_the_first_list_and_stale_ones_go_at_once(chat):
    first = chat.page.locator(".offrl-lists span").all_text_contents()
    assert "% likely to be used" in chat.buttons.first.text_content()
    typing = """reply => {
        reply.value = "Sorry,";
        reply.dispatchEvent(new Event("input"));
        return document.querySelector(".offrl-lists button");
    }"""
    assert chat.reply.evaluate(typing) is None
    chat.buttons.filter(has_not_text="____").first.click()
    text, rows = chat.reply.input_value(), chat.send()
    assert ([row["suggestion"] for row in rows], used(rows), text[:5]) == ([*first, text], [(text, False)], "Sorry")
    assert [served["typed"] for served in rows[0]["lists"]] == ["", "____"]


def test_a_reply_whose_answer_was_lost_is_retried_after_a_reload_and_stored_once(chat):
    def lose_the_answer(route):
        route.fetch()
        route.abort()

    chat.page.route("**/feedback", lose_the_answer)
    text = chat.pick()
    chat.reply.press("Enter")
    expect(chat.page.get_by_role("alert")).to_contain_text("not in the log yet")
    chat.page.reload()
    expect(chat.page.locator("#chat p")).to_have_text([BROKEN, text])
    chat.page.unroute_all(behavior="ignoreErrors")
    assert used(chat.logged()) == [(text, False)]
    expect(chat.page.locator(".offrl [role=alert]")).to_be_empty()


def test_long_messages_do_not_break_the_chat_and_a_new_chat_starts_clean(chat):
    chat.page.get_by_label("Customer").fill("x" * 300_000)
    chat.page.keyboard.press("Enter")
    expect(chat.page.get_by_role("status")).to_contain_text("too long")
    for _ in range(5):
        chat.customer("語" * 19_000)
    chat.reply.fill("Sign here: ______")
    assert chat.send()[0]["sent_reply"] == "Sign here: ______"
    chat.page.get_by_label("Customer").fill("a draft")
    chat.page.get_by_text("New chat").click()
    assert (chat.page.get_by_label("Customer").input_value(), chat.page.locator("[role=status]").text_content()) == (
        "",
        "",
    )


def test_text_stays_text_in_its_own_direction_on_a_phone(chat):
    texts = ["<img src=x onerror=document.title=1>", "שלום, איפה החבילה?"]
    for text in texts:
        chat.customer(text)
    bubbles = chat.page.locator("#chat p")
    expect(bubbles).to_have_text([BROKEN, *texts])
    assert (chat.page.title(), chat.page.locator("img").count()) == ("offrl", 0)
    expect(bubbles.last).to_have_css("direction", "rtl")
    chat.page.set_viewport_size({"width": 340, "height": 700})
    assert chat.page.evaluate("document.documentElement.scrollWidth") <= 340


def test_the_keyboards_place_outlives_a_new_list(chat):
    chat.buttons.nth(1).focus()
    chat.page.evaluate("assistant.refresh()")
    expect(chat.buttons.nth(1)).to_be_focused()


def test_the_right_arrow_adds_the_words_on_offer_and_the_turn_logs_its_lists(desk):
    chat = Chat(*desk)
    chat.reply.fill("Could you g")
    expect(chat.page.locator(".offrl-offer span")).to_contain_text("ive me")
    chat.page.route("**/complete", lambda route: None)
    chat.reply.press("i")
    assert chat.page.locator(".offrl-offer span").text_content().startswith("ve me")
    chat.reply.press("ArrowRight")
    chat.page.unroute_all(behavior="ignoreErrors")
    assert chat.reply.input_value().startswith("Could you give me")
    chat.send()
    assert [served["typed"] for served in chat.logged()[0]["lists"]] == [""]


def test_replies_are_logged_through_a_restart_with_another_model(desk, toy_run, tmp_path):
    page, log = desk[0].context.browser.new_page(), tmp_path / "log.jsonl"
    with served(toy_run / "models/tf", "--log", log) as client:
        page.goto(str(client.base_url))
        chat = Chat(page, log, toy.QUESTIONS[0])
        text = chat.pick()
    chat.reply.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("not in the log yet")
    with served(toy_run / "models/dt", "--log", log, port=client.base_url.port):
        expect(page.locator(".offrl h2")).to_have_text(["dt"])
        expect(page.get_by_role("alert")).to_be_empty()
        chat.reply.fill("bye")
        rows = [row for row in chat.send() if not row["rank"]]
    assert [(row["model"], row["sent_reply"], row["used"]) for row in rows] == [
        ("tf", text, True),
        ("dt", "bye", False),
    ]

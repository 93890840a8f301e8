"""The page in a browser, on small random models."""

import re
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

expect.set_options(timeout=60_000)
TYPED = '词元<img src=x onerror="window.ran=1">${window.ran=1}{{7*7}}<b>'


@pytest.fixture(scope="module")
def page(browser, running, llama, text_checkpoint, stock_unet, tmp_path_factory):
    from diffusers import DDPMPipeline, DDPMScheduler

    DDPMPipeline(stock_unet(), DDPMScheduler()).save_pretrained(
        unet := tmp_path_factory.mktemp("unet")
    )
    models = "--model", llama, "--draft", text_checkpoint(num_hidden_layers=1), "--diffusion", unet
    with running("explore", *models, "--no-browser") as url:
        page, hosts = browser.new_page(), set()
        page.set_default_timeout(60_000)
        page.on("request", lambda request: hosts.add(urlsplit(request.url).netloc))
        page.goto(url, timeout=90_000)
        yield page
        assert hosts <= {urlsplit(url).netloc, ""}
        assert page.evaluate("window.ran") is None
        page.close()


def settle(page):
    page.evaluate("new Promise(done => setTimeout(() => requestAnimationFrame(done), 500))")


def tab(page, name):
    page.get_by_role("tab", name=name, exact=True).click()
    settle(page)
    return page.locator(".block.view:visible")


def enter(page, label, value):
    """Gradio resets a tab's fields just after it opens, before any person could type."""
    field = page.get_by_label(label)
    for _ in range(10):
        field.fill(str(value))
        settle(page)
        if field.input_value() == str(value):
            return
    pytest.fail(f"{label} does not keep what is typed.")


def slide(page, label, value):
    enter(page, f"number input for {label}", value)


def submit(page, label, text, button):
    enter(page, label, text)
    page.get_by_role("button", name=button).click()


def drop(page, path):
    with page.expect_file_chooser() as chooser:
        page.locator("button:visible", has_text="Drop File Here").click()
    chooser.value.set_files(path)


def test_a_picture_fades_along_the_slider(page, bars_folder):
    shown = tab(page, "Noising")
    drop(page, bars_folder / "down" / "0.png")
    expect(shown).to_contain_text("Step 200: signal 65.9%")
    clean, noisy = (each.get_attribute("src") for each in shown.locator("img").all())
    assert clean != noisy
    slide(page, "Noising step", 0)
    expect(shown.locator("img").last).to_have_attribute("src", clean)


def test_generation_shows_with_and_without_noise(page):
    shown = tab(page, "Denoising")
    page.get_by_role("button", name="Generate an image").click()
    expect(shown).to_contain_text("step 50 of 50")
    assert len({each.get_attribute("src") for each in shown.locator("img").all()}) > 2
    slide(page, "Look back at step", 1)
    expect(shown).to_contain_text("step 1 of 50")
    assert len({each.get_attribute("src") for each in shown.locator("img").all()}) == 2


def test_typed_text_stays_text(page):
    shown = tab(page, "Tokens")
    enter(page, "Sentence", TYPED)
    expect(shown).to_contain_text(f"{len(TYPED)} characters")
    texts = shown.locator(".chip").evaluate_all("all => all.map(chip => chip.firstChild.data)")
    assert "".join(texts).replace("…", "").replace("·", " ") == TYPED


def test_greedy_text_stands_beside_sampled_text(page):
    shown = tab(page, "Sampling")
    submit(page, "Text to continue", TYPED, "Continue twice")
    expect(shown.last.locator("small").first).to_have_text(re.compile(r"[01]\.\d\d"))
    expect(shown.first).to_contain_text(TYPED)


def test_speculation_is_coloured(page):
    shown = tab(page, "Speculation").last
    page.get_by_role("button", name="Answer").click()
    expect(shown).to_contain_text("passes")
    submit(page, "Question", "1" * 600, "Answer")
    expect(shown.locator(".problem")).to_contain_text("Shorten it")


def test_an_edited_text_is_examined_again(page):
    shown = tab(page, "Watermark")
    page.get_by_role("button", name="Write with a mark").click()
    expect(shown).to_contain_text("scored tokens")
    enter(page, "Text to examine", "abc")
    expect(shown).to_contain_text("too short to tell")
    expect(shown.locator("img")).to_have_count(1)


def test_the_tuning_figures_follow_their_sliders(page):
    shown = tab(page, "Tuning")
    expect(shown.last).to_contain_text("0.693")
    slide(page, "Rank", 16)
    expect(shown.first).to_contain_text("131,072 parameters, 0.78%")
    slide(page, "Margin", 20)
    expect(shown.last).to_contain_text("0.127")


def test_a_table_gets_its_three_intervals(page, tmp_path):
    shown, name = tab(page, "Intervals"), "<b>正面</b>${window.ran=1}"
    rows = [f"{x if n < 40 else ''},{x}" for n, x in enumerate([name, "甲", "乙", "甲"] * 100)]
    (tmp_path / "reviews.csv").write_text("\n".join(["Label,Prediction", *rows]), "utf-8")
    drop(page, tmp_path / "reviews.csv")
    for words in ("labels only", "predictions only", "corrected", name):
        expect(shown).to_contain_text(words)

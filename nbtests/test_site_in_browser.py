"""The site as a reader sees it, opened from a disk in Chromium. Each check is also shown a fault that it must find."""

import base64
import contextlib
import io
import os
import re
import shutil
import threading
from dataclasses import dataclass
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import unquote, urldefrag

import nbformat
import pandas as pd
import pytest
from bs4 import BeautifulSoup
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output
from PIL import Image

from engines.paths import DATA, NOTEBOOKS
from helpers.workshop.book import lessons_in
from helpers.workshop.classroom import merge
from helpers.workshop.site import build_site

BROWSERS = ("google-chrome", "chromium", "chromium-browser")
BROWSER = os.environ.get("TPS_BROWSER") or next(filter(None, map(shutil.which, BROWSERS)), None)
if not os.environ.get("TPS_BROWSER") and not (BROWSER and find_spec("playwright")):  # a named browser must work
    pytest.skip("The site's tests need Chromium or Chrome, and `pip install playwright`.", allow_module_level=True)

SLIDE_FAULTS = Path(__file__).with_name("slide_faults.js").read_text(encoding="utf-8")
DECK_IS_READY = "window.Reveal?.isReady?.()"
LINKS_IDS_AND_WIDTH = """async () => {
    const all = (selector) => [...document.querySelectorAll(selector)];
    all("details").forEach((answer) => (answer.open = true));
    await document.fonts.ready;
    const links = all("a[href]:not(.slide-number a)").map((link) => link.href);
    return [links, all("[id]").map((part) => part.id), document.documentElement.scrollWidth];
}"""
LESSONS = [lesson.stem for lesson in lessons_in(NOTEBOOKS)]
PATIENCE_MS = 90_000  # a lesson's race may be using the same cores
AWKWARD = "99_awkward"
PHONE, PROJECTOR = {"width": 390, "height": 844}, {"width": 1280, "height": 720}


def awkward_lesson():
    """Everything in it is too large for one slide."""
    chart = io.BytesIO()
    Image.new("RGB", (935, 1500), "grey").save(chart, "png")
    picture = {"image/png": base64.b64encode(chart.getvalue()).decode()}
    rows = pd.DataFrame({"value": range(60)}, pd.MultiIndex.from_product([["first", "second"], range(30)]))

    def shows(data, **metadata):
        return new_output("display_data", data, metadata=metadata)

    recorded = [shows({"text/markdown": "> **Recorded run**"}), shows({"text/plain": "a recorded line\n" * 60})]
    cells = [
        new_markdown_cell("# 99 · Awkward\n\n" + "An opening paragraph that goes on.\n\n" * 20),
        new_markdown_cell("## A list\n\n" + "".join(f"{number}. item{number}\n" for number in range(1, 41))),
        new_markdown_cell("## Examples\n\nThe first caption."),
        new_code_cell("first_example = 1"),
        new_markdown_cell("A remark for the speaker.\n\nThe second caption."),
        new_code_cell("\n".join(f"line{number} = '{'x' * 3 * number}'" for number in range(70)), outputs=recorded),
        new_code_cell("rows", outputs=[shows({"text/html": rows.to_html()})]),
        new_code_cell("draw()", outputs=[shows(picture, **{"image/png": {"alt": "A tall chart."}})]),
        new_markdown_cell("![A pasted picture.](attachment:a.png)", attachments={"a.png": picture}),
        new_code_cell("measure()", outputs=[new_output("stream", text="<b>41</b> GB/s\n")]),
        new_markdown_cell("## Guess\n\nMeasure again."),
        new_code_cell("measure()", outputs=[new_output("stream", text="156 GFLOP/s\n")]),
        new_markdown_cell("**Predict.** How fast?\n\n<details><summary>Answer</summary>\n\nVery fast.\n\n</details>"),
    ]
    return new_notebook(cells=cells)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The course's own site, with one more lesson and a class page."""
    folder = tmp_path_factory.mktemp("built").resolve()
    lessons = shutil.copytree(NOTEBOOKS, folder / "lessons", copy_function=shutil.copyfile)
    nbformat.write(awkward_lesson(), lessons / f"{AWKWARD}.ipynb")
    with contextlib.redirect_stderr(io.StringIO()) as warnings:
        build_site(folder / "site", lessons)
    assert warnings.getvalue() == ""
    shutil.copytree(DATA / "results" / "mine", folder / "site" / "class" / "Ada")
    merge(folder / "site" / "class")
    return folder / "site"


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=BROWSER)


@pytest.fixture(scope="module")
def page(browser):
    """One tab serves all the tests, because a new one takes seconds to warm up."""
    with browser.new_context(viewport=PROJECTOR, reduced_motion="reduce") as context:
        context.set_default_timeout(PATIENCE_MS)
        yield context.new_page()


@pytest.fixture
def server(site):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=site)) as listening:
        threading.Thread(target=listening.serve_forever).start()
        yield f"http://127.0.0.1:{listening.server_port}"
        listening.shutdown()


@dataclass
class Visit:
    links: list[str]
    ids: list[str]
    width: int
    requests: list[str]
    errors: list[str]


def visit(browser, paths):
    """Open each page on a phone that has no network, with its worked answers unfolded."""
    visits, requests, errors = {}, [], []
    with browser.new_context(viewport=PHONE, offline=True) as context:
        context.set_default_timeout(PATIENCE_MS)
        page = context.new_page()
        page.on("request", lambda request: requests.append(request.url))
        page.on("requestfailed", lambda request: errors.append(f"{request.url} did not load"))
        page.on("pageerror", lambda error: errors.append(str(error)))
        for path in paths:
            page.goto(path.as_uri())
            if path.stem.endswith("_slides"):
                page.wait_for_function(DECK_IS_READY)
            visits[path.as_uri()] = Visit(*page.evaluate(LINKS_IDS_AND_WIDTH), requests.copy(), errors.copy())
            requests.clear()
            errors.clear()
    return visits


@pytest.fixture(scope="module")
def visits(browser, site):
    return visit(browser, site.rglob("*.html"))


def dead_links(visits, site):
    files = {path.as_uri() for path in site.rglob("*")}
    local = {urldefrag(link) for seen in visits.values() for link in seen.links if not link.startswith("http")}
    return sorted(
        f"{address}#{fragment}"
        for address, fragment in local
        if address not in files or (fragment and unquote(fragment) not in visits[address].ids)
    )


def outside_requests(visits, site):
    inside = (f"{site.as_uri()}/", "data:")
    return [address for seen in visits.values() for address in seen.requests if not address.startswith(inside)]


def too_wide(visits):
    return [address for address, seen in visits.items() if seen.width > PHONE["width"]]


def test_every_page_stands_alone_links_truly_and_fits_a_phone(visits, site):
    assert len(visits) > 2 * len(LESSONS) + 15
    assert dead_links(visits, site) == []
    assert outside_requests(visits, site) == []
    assert too_wide(visits) == []
    assert [error for seen in visits.values() for error in seen.errors] == []


def test_faults_planted_in_a_page_are_found(browser, visits, site, server, tmp_path):
    results, gone = (site / "docs" / "results.html").as_uri(), (site / "gone.html").as_uri()
    (planted := tmp_path / "planted.html").write_text(
        f'<a href="{results}#No-Such-Heading">a</a><a href="{gone}">b</a><img src="{server}/logo.png">'
        '<p style="width: 400px">wide</p><script>broken()</script>'
    )
    with_faults = visits | visit(browser, [planted])
    assert dead_links(with_faults, site) == [f"{results}#No-Such-Heading", f"{gone}#"]
    assert f"{server}/logo.png" in outside_requests(with_faults, site)
    assert too_wide(with_faults) == [planted.as_uri()]
    assert len(with_faults[planted.as_uri()].errors) == 2


def search(page, root, query):
    page.goto(f"{root}/index.html")
    page.fill(".sidebar-search", query)
    page.keyboard.press("Enter")
    page.locator("p.search-summary", has_text=re.compile("finished|did not match")).wait_for()
    return page.locator("ul.search li > a").all_inner_texts()


def test_search_finds_the_kv_cache_from_a_disk_and_from_a_server(page, site, server):
    for root in (site.as_uri(), server):
        found = search(page, root, "KV cache")
        assert "Glossary" in found and any(title.startswith("02") for title in found[:5])
    without_the_term = re.sub("(?i)kv|cach", "xx", (site / "searchindex.js").read_text(encoding="utf-8"))
    page.route("**/searchindex.js", lambda route: route.fulfill(body=without_the_term), times=1)
    assert search(page, server, "KV cache") == []


def test_the_front_page_leads_through_a_term_to_its_lesson_and_onwards(page, site):
    for term, lesson in (("AWQ", "03"), ("KV cache", "02")):
        page.goto((site / "index.html").as_uri())
        page.locator(f"#topics a[href$='#term-{term.replace(' ', '-')}']").first.click()
        page.locator("dt:target + dd a").first.click()
        page.wait_for_url(f"**/notebooks/{lesson}_*")
    assert page.locator("mfrac").count() > 0 and "\\frac" not in page.inner_text("article")
    assert [page.inner_text(f".{side}-page .title")[:2] for side in ("prev", "next")] == ["01", "03"]
    assert not page.locator("details p").first.is_visible()
    alts = page.eval_on_selector_all("article img", "pictures => pictures.map(picture => picture.alt)")
    assert alts and all(" " in alt for alt in alts)  # Sphinx falls back on the file's name
    page.emulate_media(color_scheme="dark")
    background = page.evaluate("getComputedStyle(document.body).backgroundColor")
    assert max(map(int, re.findall(r"\d+", background))) < 50
    page.click(".to-slides")
    page.wait_for_function(DECK_IS_READY)


def open_deck(page, site, lesson):
    page.goto("about:blank")  # from the same deck, the browser would not load it afresh
    page.goto((site / "notebooks" / f"{lesson}_slides.html").as_uri())
    page.wait_for_function(DECK_IS_READY)


def words(texts):
    return set(re.findall(r"\w+", " ".join(texts)))


@pytest.mark.parametrize("lesson", [*LESSONS, AWKWARD])
def test_every_slide_fits_and_no_word_of_the_lesson_is_lost(page, site, lesson):
    in_the_book = BeautifulSoup((site / "notebooks" / f"{lesson}.html").read_bytes(), "html.parser")
    for cell in in_the_book.select(".cell"):
        cell.decompose()
    prose = words(part.get_text() for part in in_the_book.article.select("p, li, td"))
    open_deck(page, site, lesson)
    assert page.evaluate(SLIDE_FAULTS) == []
    assert prose and prose - words(page.locator(".slides :is(p, li, td)").all_text_contents()) == set()
    assert not [note for note in page.locator("aside.notes").all_text_contents() if "?" in note]


def test_faults_planted_in_slides_are_found(page, site):
    open_deck(page, site, AWKWARD)
    page.evaluate("""() => {
        const bodies = document.querySelectorAll(".slides .body");
        bodies[0].lastChild.style.height = "1139px";
        bodies[1].lastChild.style.zoom = 0.5;
        bodies[2].replaceChildren();
        document.querySelector(".slides img").style.cssText = "height: 400px";
    }""")
    *first, last = page.evaluate(SLIDE_FAULTS)
    assert first == ["slide 1 is cut off", "slide 2 has small text", "slide 3 is empty"]
    assert last.endswith("has small labels")


def test_what_is_cut_loses_nothing_and_what_belongs_together_stays(page, site):
    open_deck(page, site, AWKWARD)
    slides = page.locator(".slides .body").all_text_contents()

    def slide_with(text):
        return next(slide for slide in slides if text in slide)

    assert re.findall(r"line(\d+)", "".join(slides)) == [str(number) for number in range(70)]
    assert "line0" in slide_with("second caption") and "first_example" not in slide_with("second caption")
    assert all("Recorded run" in slide for slide in slides if "a recorded line" in slide)
    assert all(page.eval_on_selector_all(".slides ol", "all => all.map(l => l.textContent.match(/\\d+/) == l.start)"))
    rows = [row.split() for row in page.locator(".slides tbody tr").all_text_contents()]
    assert rows == [["first" if value < 30 else "second", str(value % 30), str(value)] for value in range(60)]
    views = page.eval_on_selector_all("img[alt='A tall chart.']", "all => all.map(view => view.style.objectPosition)")
    assert views == ["0px 0%", "0px 50%", "0px 100%"]
    assert "156 GFLOP/s" in slide_with("How fast?") and "Very fast." not in slide_with("How fast?")
    assert "How fast?" in slide_with("Very fast.")


def test_a_deck_is_presented_from_the_keyboard(page, site):
    open_deck(page, site, AWKWARD)
    total = page.evaluate("Reveal.getTotalSlides()")

    def after(*keys):
        for key in keys:
            page.keyboard.press(key)
        return "".join(page.inner_text(".slide-number").split())

    assert after("Tab", "Tab", "Tab", "Tab", "Tab") == f"1/{total}"
    assert after("ArrowRight", "Space", "PageDown", "ArrowLeft") == f"3/{total}"
    assert after("End", "ArrowLeft") == f"{total - 1}/{total}"
    page.get_by_role("button", name="Earlier results").focus()
    assert after("Space", "ArrowRight") == f"{total - 1}/{total}"
    assert "<b>41</b> GB/s" in page.inner_text("dialog")
    assert after("Escape", "ArrowRight") == f"{total}/{total}"

    page.evaluate("Reveal.slide(Reveal.getSlides().findIndex(slide => slide.textContent.includes('A remark')))")
    remark = page.get_by_text("A remark for the speaker.").filter(visible=True)
    assert remark.count() == 0
    after("n")
    assert remark.count() == 1 and page.evaluate("Reveal.getScale()") < 1
    with page.expect_popup() as opened:
        after("s")
    opened.value.wait_for_function("document.body?.innerText.includes('A remark for the speaker.')", polling=200)
    opened.value.close()

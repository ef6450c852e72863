"""Which lessons `tps site` reads, and which files it may touch. test_site_in_browser.py looks at the pages."""

import re

import nbformat
import pytest

from engines.errors import CourseError
from engines.paths import NOTEBOOKS
from helpers.working_copy import copy_lessons
from helpers.workshop import site
from helpers.workshop.book import GLOSSARY_ROW, lessons_in


def test_a_package_install_builds_the_instructors_edits(tps, tmp_path, monkeypatch):
    copy, pages = tmp_path / "home", tmp_path / "site"
    copy_lessons(copy)
    first, *others = lessons_in(copy)
    for lesson in others:  # this also leaves the README with links that lead nowhere
        lesson.unlink()
    notebook = nbformat.read(first, 4)
    edit = "My own words, for $2 or $3.\n\nSee [the stages](docs/mine.md#stages) and `docs/load.md`. $\\nosuch$"
    notebook.cells.append(nbformat.v4.new_markdown_cell(edit))
    nbformat.write(notebook, first)
    first.with_suffix(".new.ipynb").write_text("not read")
    monkeypatch.setattr(site, "OWN_CHECKOUT", False)
    monkeypatch.setattr(site, "home_folder", lambda: copy)

    status, out, err = tps("site", pages)
    assert status == 0 and f"lessons in {copy}." in out
    assert others[0].stem in err and r"\nosuch is not typeset" in err
    for name in (f"{first.stem}.html", f"{first.stem}_slides.html"):
        page = (pages / "notebooks" / name).read_text(encoding="utf-8")
        assert "My own words, for $2 or $3." in page
        assert 'href="../docs/mine.html#stages"' in page and 'href="../docs/load.html"' in page


def test_the_working_copy_that_the_command_is_run_in_comes_first(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(site, "home_folder", lambda: tmp_path / "none")
    copy_lessons(tmp_path / "notebooks")  # as `tps lab notebooks` does in a package install
    for is_clone, expected in ((True, NOTEBOOKS), (False, tmp_path / "notebooks")):
        monkeypatch.setattr(site, "OWN_CHECKOUT", is_clone)
        assert site.default_lessons() == expected
    monkeypatch.chdir(tmp_path / "notebooks")
    monkeypatch.setattr(site, "OWN_CHECKOUT", True)
    assert site.default_lessons() == tmp_path / "notebooks"


@pytest.mark.parametrize("content", [b"", b"[]", b'{"cells": 1}', b'{"nbformat": 4}', b'{"nbformat": 9}', b"\xff"])
def test_a_damaged_lesson_is_named_and_nothing_is_written(tps, tmp_path, content):
    (tmp_path / "00_cut.ipynb").write_bytes(content)
    status, _, err = tps("site", tmp_path / "site", "--lessons", tmp_path)
    assert status == 1 and "00_cut.ipynb is not a whole notebook" in err and err.count("\n") == 1
    assert not (tmp_path / "site").exists()


def test_a_wrong_folder_is_refused(tps, tmp_path):
    assert "no lessons in" in tps("site", tmp_path / "site", "--lessons", tmp_path / "none")[2]
    (tmp_path / ".nojekyll").touch()  # any site on GitHub Pages may have one
    assert "already holds other files" in tps("site", tmp_path)[2]
    assert [path.name for path in tmp_path.iterdir()] == [".nojekyll"]


def test_a_new_build_touches_only_what_an_earlier_one_wrote(tmp_path):
    site.publish({"index.html": b"1", "dropped.html": b"1", "edited.html": b"1"}, tmp_path)
    for name in ("CNAME", "edited.html"):
        (tmp_path / name).write_bytes(b"mine")
    before = site.files_in(tmp_path)
    for name in ("CNAME", "edited.html"):
        with pytest.raises(CourseError, match=f"{name} is not as `tps site` wrote it"):
            site.publish({"index.html": b"2", name: b"2"}, tmp_path)
        assert site.files_in(tmp_path) == before
    site.publish({"index.html": b"2"}, tmp_path)
    after = site.files_in(tmp_path)
    del after[site.WRITTEN]
    assert after == {"index.html": b"2", "CNAME": b"mine", "edited.html": b"mine"}


def test_every_row_of_the_glossary_reaches_the_site_with_a_lesson_that_exists():
    glossary = (NOTEBOOKS / "glossary.md").read_text(encoding="utf-8")
    rows = GLOSSARY_ROW.findall(glossary)
    assert len(rows) == len(re.findall(r"^\|", glossary, re.MULTILINE)) - 2  # less the header and its rule
    named = {number for _, _, numbers in rows for number in numbers.split(", ")}
    assert named <= {lesson.name[:2] for lesson in lessons_in(NOTEBOOKS)}

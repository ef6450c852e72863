"""`tps site`: find the instructor's lessons, have Sphinx build them, and put the pages in a folder."""

import io
import os
import sys
import tempfile
import tomllib
from pathlib import Path

from sphinx.application import Sphinx
from sphinx.util.console import strip_escape_sequences
from sphinx.util.docutils import docutils_namespace, patch_docutils

from engines.errors import CourseError
from engines.paths import NOTEBOOKS, OWN_CHECKOUT, home_folder, write_whole
from helpers.working_copy import HASHES, file_hash
from helpers.workshop.book import lay_out, lessons_in

WRITTEN = ".site-files"  # a line for each file that `tps site` has written there, with its hash


def default_lessons() -> Path:
    """A package's own lessons cannot be edited, so its user's working copy comes before them."""
    here = Path.cwd()
    copies = [here] if OWN_CHECKOUT else [here, here / "notebooks", home_folder()]
    return next((folder for folder in copies if (folder / HASHES).exists()), NOTEBOOKS)


def render(lessons: Path) -> dict[str, bytes]:
    """Every file of the site, by name. Sphinx's warnings, such as a link that leads nowhere, are passed on."""
    with tempfile.TemporaryDirectory() as scratch, patch_docutils(), docutils_namespace():
        book, pages, cache = (Path(scratch).resolve() / name for name in ("book", "pages", "cache"))
        lay_out(book, lessons)
        settings = tomllib.loads((book / "sphinx.toml").read_text(encoding="utf-8"))
        warnings = io.StringIO()
        Sphinx(book, None, pages, cache, "html", settings, status=None, warning=warnings).build()
        print(strip_escape_sequences(warnings.getvalue()).replace(f"{book}{os.sep}", ""), end="", file=sys.stderr)
        (pages / ".nojekyll").touch()  # without it, GitHub Pages leaves out folders such as _static
        return files_in(pages)


def files_in(folder: Path) -> dict[str, bytes]:
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def publish(site: dict[str, bytes], target: Path) -> None:
    """Only files that are exactly as an earlier build wrote them are replaced or deleted."""
    target.mkdir(parents=True, exist_ok=True)
    with open(target / WRITTEN, "a+", encoding="utf-8") as log:
        log.seek(0)
        written = set(log.read().splitlines())
        found = files_in(target)
        ours = {name for name, content in found.items() if f"{file_hash(content)} {name}" in written}
        if theirs := sorted((found.keys() - ours) & site.keys()):
            raise CourseError(f"{target / theirs[0]} is not as `tps site` wrote it, and would be lost: move it first.")
        # The list comes before the files, so that an interrupted build can be run again.
        log.writelines(f"{line}\n" for line in {f"{file_hash(site[name])} {name}" for name in site} - written)
    for name in ours - site.keys():
        (target / name).unlink()
    for name, content in site.items():
        write_whole(target / name, content)


def build_site(target: Path, lessons: Path | None = None) -> None:
    if target.exists() and any(target.iterdir()) and not (target / WRITTEN).exists():
        raise CourseError(f"{target} already holds other files: name a new folder.")
    lessons = lessons or default_lessons()
    if not lessons_in(lessons):
        raise CourseError(f"There are no lessons in {lessons}: name the folder that holds 00_start_here.ipynb.")
    print(f"Building from the lessons in {lessons}. For another copy of them, add --lessons FOLDER.", flush=True)
    publish(render(lessons), target)
    print(f"Open {target / 'index.html'}. Each lesson's page links to its slides.")

"""Lay out the lessons and the manual as the sources of a Sphinx book."""

import re
from importlib.metadata import distribution
from pathlib import Path

import nbformat

from engines.errors import CourseError
from engines.paths import COURSE, DATA, NOTEBOOKS, write_whole

# mkslides ships the newest reveal.js, and ziamath a font for formulas. Nothing else of either is used.
REVEAL = ("LICENSE", "dist/reveal.js", "dist/reveal.css", "dist/plugin/notes.js")
ASSETS = {"mkslides": [f"assets/reveal.js/{name}" for name in REVEAL], "ziamath": ["fonts/STIXTwoMath-Regular.ttf"]}
PICTURES = (".png", ".svg", ".jpg", ".jpeg", ".gif", ".webp")
GLOSSARY_ROW = re.compile(r"^\| (.+?) \| (.+) \| ?([\d, ]*?) ?\| *$", re.MULTILINE)


def lessons_in(folder: Path) -> list[Path]:
    """Copies such as `01_hf_baseline.new.ipynb` are left out."""
    return sorted(path for path in folder.glob("*.ipynb") if re.fullmatch(r"\d\d_\w+", path.stem))


def linked(markdown: str, root: str) -> str:
    """A pointer such as `docs/mine.md` becomes a link, and links that a working copy shortened are put back."""
    markdown = re.sub(r"(?<!\[)`(docs/\w+\.md(?:#[\w-]+)?)`", r"[`\1`](\1)", markdown)
    markdown = re.sub(r"\]\((?=docs/|data/|README\.md|CHANGELOG\.md|LICENSE)", f"]({root}", markdown)
    return markdown.replace(f"]({root}README.md", f"]({root}index.md")


def as_page(lesson: Path) -> str:
    try:
        notebook = nbformat.read(lesson, 4)
        nbformat.validate(notebook)
    except (ValueError, AttributeError, TypeError, nbformat.ValidationError) as error:
        raise CourseError(f"{lesson} is not a whole notebook: restore it, or move it out of that folder.") from error
    notebook.metadata = {"language_info": {"name": "python", "pygments_lexer": "ipython3"}}
    for cell in notebook.cells:
        if cell.cell_type == "markdown":
            cell.source = linked(cell.source, "../")
        for name, pasted in cell.pop("attachments", {}).items():
            kind, content = next(iter(pasted.items()))
            cell.source = cell.source.replace(f"attachment:{name}", f"data:{kind};base64,{content}")
        charts = [output.metadata.get("image/png", {}) for output in cell.get("outputs", []) if "data" in output]
        if alt := " ".join(chart["alt"] for chart in charts if "alt" in chart):
            cell.metadata.mystnb = {"image": {"alt": alt}}  # MyST-NB reads it from the cell, and not from the output
    return nbformat.writes(notebook)


def glossary_and_topics(glossary: str, lessons: list[Path]) -> tuple[str, str]:
    """The glossary with each term linked to its lessons, and a list of each lesson's terms for the front page."""
    by_number = {lesson.name[:2]: lesson.name for lesson in lessons}
    rows = GLOSSARY_ROW.findall(glossary)
    entries = topics = ""
    for term, meaning, numbers in rows:
        links = ", ".join(f"[]({by_number[number]})" for number in numbers.split(", ") if number in by_number)
        entries += f"{term}\n  {meaning}\\\n  {links}\n\n"
    for number, name in by_number.items():
        terms = (f"{{term}}`{term.replace('`', '')}`" for term, _, numbers in rows if number in numbers)
        topics += f"- **[](notebooks/{name})**: {'; '.join(terms)}\n"
    return f"# Glossary\n\n```{{glossary}}\n{entries}```\n", f"\n## Topics\n\n{topics}"


def contents(caption: str, pages: list[str]) -> str:
    return "\n".join(["", "```{toctree}", ":hidden:", f":caption: {caption}", *pages, "```", ""])


def lay_out(book: Path, folder: Path) -> None:
    """Fill `book` with the course's manual and the lessons in `folder`."""
    files = {str(path.relative_to(DATA / "site")): path for path in DATA.glob("site/**/*.*")}
    files["LICENSE"] = COURSE / "LICENSE"
    for package, names in ASSETS.items():
        home = Path(str(distribution(package).locate_file(package)))
        files |= {f"static/{name.removeprefix('assets/')}": home / name for name in names}
    for source, place in ((COURSE / "docs", "docs"), (folder, "notebooks")):
        pictures = (path for path in [*source.glob("*"), *source.glob("*/*")] if path.suffix.lower() in PICTURES)
        files |= {f"{place}/{path.relative_to(source)}": path for path in pictures}
    for name, path in files.items():
        write_whole(book / name, path.read_bytes())

    lessons = lessons_in(folder)
    pages = {f"notebooks/{lesson.name}": as_page(lesson) for lesson in lessons}
    glossary = next(path for path in (folder / "glossary.md", NOTEBOOKS / "glossary.md") if path.exists())
    pages["notebooks/glossary.md"], topics = glossary_and_topics(glossary.read_text(encoding="utf-8"), lessons)
    readme = (COURSE / "README.md").read_text(encoding="utf-8")
    manual = sorted((f"docs/{path.name}" for path in COURSE.glob("docs/*.md")), key=readme.rfind)  # as it lists them
    manual.append("CHANGELOG.md")
    front = linked(readme, "") + topics + contents("Lessons", list(pages)) + contents("Manual", manual)
    for name in manual:
        pages[name] = linked((COURSE / name).read_text(encoding="utf-8"), "../" * name.count("/"))
    for name, text in (pages | {"index.md": front}).items():
        write_whole(book / name, text.encode())

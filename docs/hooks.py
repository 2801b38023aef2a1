"""Tells MkDocs which files make the manual, and turns notebooks and examples into pages.

Every page has the path that its file has in the repository. So one relative link works both there
and in the site, and MkDocs checks it.
"""

import ast
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from nbconvert import MarkdownExporter

ROOT = Path(__file__).parent.parent
NOTEBOOKS = MarkdownExporter(
    config={
        "CoalesceStreamsPreprocessor": {"enabled": True},  # one block for what a cell prints
        "ExtractOutputPreprocessor": {"enabled": False},  # pictures stay inside the page
    }
)


class Page(File):
    """A file that MkDocs renders as Markdown, whatever its name ends in."""

    def is_documentation_page(self) -> bool:
        return True


def notebook(path: Path) -> tuple[str, str]:
    """Returns a notebook's page, with the outputs that it has stored, and its title."""
    text, _ = NOTEBOOKS.from_filename(str(path))
    return text, text.splitlines()[0].removeprefix("# ")


def example(path: Path) -> tuple[str, str]:
    """Returns an example's page, and the first line of its docstring."""
    source = path.read_text()
    docstring = ast.get_docstring(ast.parse(source)) or ""
    return f"# {path.name}\n\n```python\n{source}```\n", docstring.partition("\n")[0]


FOLDERS = {"notebooks": ("*.ipynb", notebook), "examples": ("*.py", example)}


def _number_and_name(path: Path) -> tuple[int, str]:
    number = path.name.partition("_")[0]
    return int(number) if number.isdigit() else 0, path.name


def generated_pages() -> dict[str, str]:
    """Returns the Markdown of each file in `FOLDERS`, and of each folder's index, by path."""
    pages = {}
    for folder, (pattern, convert) in FOLDERS.items():
        index = [f"# {folder.title()}\n", "| File | What it shows |", "| --- | --- |"]
        for path in sorted((ROOT / folder).glob(pattern), key=_number_and_name):
            name = f"{folder}/{path.name}"
            pages[name], summary = convert(path)
            index.append(f"| [{path.name}]({name}) | {summary} |")
        pages[folder] = "\n".join(index)
    return pages


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Returns the theme's files and the repository's pages, in place of what is in `docs/`."""
    site = [file for file in files if file.src_dir != config.docs_dir]
    for pattern in ("README.md", "CHANGELOG.md", "CONTRIBUTING.md", "docs/*.md", "docs/*.png"):
        for path in ROOT.glob(pattern):
            name = str(path.relative_to(ROOT))
            site.append(File(name, str(ROOT), config.site_dir, config.use_directory_urls))
    site += [Page.generated(config, name, content=text) for name, text in generated_pages().items()]
    return Files(site)

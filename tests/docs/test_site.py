"""The manual's site shows what GitHub shows, and its strict build refuses a broken link.

`.ci/run` builds the whole site. MkDocs is imported late, since a GPU's host need not have it.
"""

import logging
import re
import shutil

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.no_device


def test_python_markdown_finds_the_blocks_and_anchors_that_github_does():
    """It is stricter: a list or a table needs a blank line before it, and nesting four spaces."""
    import markdown
    import mkdocs.config
    import nbformat
    from markdown_it import MarkdownIt

    config = mkdocs.config.load_config(str(ROOT / "mkdocs.yml"))
    settings = config.mdx_configs | {"pymdownx.highlight": {"use_pygments": False}}
    site = markdown.Markdown(extensions=config.markdown_extensions, extension_configs=settings)
    github = MarkdownIt("commonmark").enable("table")

    texts = {path.name: path.read_text() for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]}
    for path in ROOT.glob("notebooks/*.ipynb"):
        cells = nbformat.read(path, 4).cells
        texts[path.name] = "\n\n".join(c.source for c in cells if c.cell_type == "markdown")

    def tags(html):
        return re.findall(r"<(h\d|ul|ol|li|table|tr|td|pre|code|em|strong|img)\b", html)

    differing = [
        name
        for name, text in texts.items()
        if tags(site.reset().convert(text)) != tags(github.render(text))
    ]
    assert differing == []
    assert 'id="one-image-and-vmap--top_k"' in site.convert("## One image, and `vmap` & `top_k`")


@pytest.fixture
def build(tmp_path, caplog):
    """Builds a small repository with the real configuration. The argument ends its notebook."""
    import mkdocs.commands.build
    import mkdocs.config
    import nbformat

    for name in ("mkdocs.yml", "docs/hooks.py", "docs/build.py", "examples/digits.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)
    (tmp_path / "notebooks").mkdir()
    (tmp_path / "README.md").write_text("# Home\n\n## Speed\n\n[All](examples)")
    caplog.set_level(logging.WARNING)

    def run(last_words):
        notebook = nbformat.read(ROOT / "notebooks/1_quick_start.ipynb", 4)
        code = [cell for cell in notebook.cells if cell.cell_type == "code"]
        notebook.cells = [nbformat.v4.new_markdown_cell(f"# A notebook\n\n{last_words}"), *code]
        nbformat.write(notebook, tmp_path / "notebooks/1.ipynb")
        nav = ["README.md", "examples", "notebooks", "notebooks/1.ipynb"]
        config = mkdocs.config.load_config(
            str(tmp_path / "mkdocs.yml"), nav=nav, watch=[], strict=True
        )
        mkdocs.commands.build.build(config)
        return tmp_path / "site"

    return run


def test_notebooks_and_examples_become_linked_pages(build):
    site = build("[Speed](../README.md#speed), [a CNN](../examples/digits.py)")
    page = (site / "notebooks/1.html").read_text()
    assert 'href="../index.html#speed"' in page and 'href="../examples/digits.html"' in page
    assert 'src="data:image/png;base64,' in page and "0.22222222" in page
    assert 'href="examples/digits.html"' in (site / "examples.html").read_text()
    assert "load_digits" in (site / "search/search_index.json").read_text()
    assert list(site.rglob("*.py")) == []


@pytest.mark.parametrize("target", ["../README.md#sped", "../examples/digit.py"])
def test_a_broken_link_in_a_notebook_fails_the_build(build, caplog, target):
    from mkdocs.exceptions import Abort

    with pytest.raises(Abort, match="1 warnings in strict mode"):
        build(f"[A typo]({target})")
    assert target in caplog.text

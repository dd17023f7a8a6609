"""The docs' examples run, and their links, paths and names lead somewhere."""

import re

import pytest

from tests.helpers import ROOT, run_python

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = {
    f"{page.name}-{index}": code
    for page in PAGES
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    if code.startswith("import ")  # the others are fragments
}
PATH = r"`([\w./]+(?:\.py|/))`"  # from the repository's root, or the package's


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_runs_and_checks_its_result(name):
    code = EXAMPLES[name]
    assert "assert" in code and len(code.splitlines()) < 30
    exec(code, {"__name__": __name__})


@pytest.mark.cardless
def test_the_llama_example_trains_alike_before_and_after_convert():
    output = run_python((ROOT / "examples/llama_block.py").read_text(), CUDA_VISIBLE_DEVICES="")
    stock, converted = map(float, re.findall(r"tokens/s, loss (\S+)", output))
    assert "1 MLPs fused" in output and converted == pytest.approx(stock, rel=0.01)


@pytest.mark.cardless
def test_the_gpt2_example_trains_alike_with_our_layers_and_loss(tmp_path):
    (text := tmp_path / "text.txt").write_text("Größe, 大小. " * 9)
    output = run_python((ROOT / "examples/gpt2.py").read_text(), text, CUDA_VISIBLE_DEVICES="")
    stock, ours = map(float, re.findall(r"tokens/s, loss (\S+)", output))
    assert ours == pytest.approx(stock, rel=1e-3) and stock < 10.8  # log(50257), where it starts


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_paths(page):
    assert [path for path in re.findall(PATH, page.read_text()) if not find(path)] == []


def test_the_tests_that_are_named_exist():
    named = {name for page in PAGES for name in re.findall(r"`(test_\w+)`", page.read_text())}
    sources = "".join(path.read_text() for path in ROOT.glob("tests/**/test_*.py"))
    assert named and not named - set(re.findall(r"^def (\w+)", sources, re.MULTILINE))


def test_a_name_beside_a_file_is_in_that_file():
    """In each table row and numbered step of the contributors' page."""
    page = (ROOT / "docs/contributing.md").read_text()
    items = re.findall(r"^\|.*|^\d+\. .*(?:\n +.*)*", page, re.MULTILINE)
    files = {item: re.findall(r"`([\w/]+\.py)`", item) for item in items if ".py`" in item}
    assert files
    for item, paths in files.items():
        words = set(re.findall(r"\w+", " ".join(find(path).read_text() for path in paths)))
        names = re.findall(r"`([\w.]+)`", re.sub(PATH, "", item))
        assert not {word for name in names for word in name.split(".")} - words, item


def find(path):
    return next((x for x in (ROOT / path, ROOT / "hopper_gemm" / path) if x.exists()), None)


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]

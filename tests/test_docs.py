"""The docs' examples run, and their links lead somewhere."""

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


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]

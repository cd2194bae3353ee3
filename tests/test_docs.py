"""The manual: its programs run and print what it says, and its links lead somewhere."""

import re
from pathlib import Path

import pytest
from harness import forked, torchrun

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCKS = {
    f"{page.stem}_{number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}
# A block whose first line names a file is a module, which the programs may import.
MODULES = {m[1]: code for code in BLOCKS.values() if (m := re.match(r"# (\w+\.py)\n", code))}
PROGRAMS = {
    n: code for n, code in BLOCKS.items() if "import " in code and code not in MODULES.values()
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_program_prints_what_its_comment_says(name, tmp_path):
    for file, code in MODULES.items():
        (tmp_path / file).write_text(code)
    (script := tmp_path / "program.py").write_text(code := PROGRAMS[name])
    [expected] = re.findall(r"print\(.*\)  # (.*)", code)
    printed = torchrun(script) if "# under torchrun" in code else forked(script).stdout
    assert printed == f"{expected}\n"


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    links = [(p, to) for p in PAGES for to in re.findall(r"\]\((?!http)([^) ]+)\)", p.read_text())]
    assert len(links) > 20
    for page, link in links:
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (page.name, link)

"""The manual's code runs, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

from tests import only

ROOT = Path(__file__).parents[1]
PAGES = {page: page.read_text("utf-8") for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]}
CODE = {
    page.name: "\n".join(blocks)
    for page, text in sorted(PAGES.items())
    if (blocks := re.findall(r"```python\n(.*?)```", text, re.DOTALL))
}


def requirements(page):
    """The extras that the page names, and the packages that its code imports or a comment names.

    A page that imports only the runtime gets only that.
    """
    text = next(text for path, text in PAGES.items() if path.name == page)
    extras = re.findall(r"`(\w+)`\s+extra|pip install \"?\.\S*\[([\w,]+)\]", text)
    imported = re.findall(r"^\s*(?:import|from) (\w+)", CODE[page], re.MULTILINE)
    owners = only.owners_of_modules()
    alone = "deeptlf_runtime" in imported and "deeptlf_kernels" not in imported
    return [
        f"{'./runtime' if alone else '.'}[{','.join(filter(None, sum(extras, ())))}]",
        *" ".join(re.findall(r"#.*pip install (.*)", CODE[page])).split(),
        *{owner for name in set(imported) - {*only.OURS["."]} for owner in owners.get(name, ())},
    ]


@pytest.mark.parametrize("page", CODE)
def test_the_code_on_a_page_runs_with_only_what_the_page_names(page, tmp_path):
    only.call(requirements(page), "tests.only:run_code", CODE[page], cwd=tmp_path)


def test_links_between_pages_lead_somewhere():
    for page, text in PAGES.items():
        prose = re.sub(r"```.*?```", "", text, flags=re.DOTALL)
        for target in re.findall(r"\]\((?!http)([^)#]+)", prose):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"

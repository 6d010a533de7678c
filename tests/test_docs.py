import re
import runpy
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_reference_is_current():
    generator = runpy.run_path(str(ROOT / "docs/generate.py"))
    assert generator["PAGE"].read_text() == generator["page"](), "run `make docs`"


def test_every_link_leads_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\(([^)#]*)(?:#([^)]*))?\)", page.read_text()):
            text = (page.parent / path if path else page).read_text(errors="replace")
            headings = [re.sub(r"[^\w-]", "", title.lower().replace(" ", "-")) for title in re.findall("#+ (.*)", text)]
            assert not anchor or anchor in headings, (page.name, path, anchor)


def test_the_python_example_runs(cluster):
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/api.md").read_text(), re.DOTALL)[1]
    assert cluster.run(sys.executable, "-c", example).stdout == "Finished\n[b'1\\n', b'4\\n', b'9\\n', b'done\\n']\n"


def test_the_demo_prints_its_answer(cluster):
    assert "pi is about 3.14" in cluster.run("sh", ROOT / "examples/pi/demo.sh").stdout

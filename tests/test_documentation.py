"""The Python examples of each page run, in order and as one script, and its links lead to files that exist.

A block that cannot run here has the line `<!-- not run: REASON -->` before it. Addresses in the examples are replaced
with those of a cluster and a store that the test has made.
"""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from scaler import SchedulerClusterCombo

PROJECT_DIRECTORY = Path(__file__).parent.parent
PAGES = {
    str(path.relative_to(PROJECT_DIRECTORY)): path.read_text(encoding="utf-8")
    for path in [PROJECT_DIRECTORY / "README.md", *sorted(PROJECT_DIRECTORY.glob("docs/**/*.md"))]
}


def extract_examples(page):
    blocks = re.findall(r"^(<!-- not run: [^\n]+ -->\n+)?```python\n(.*?)^```", PAGES[page], re.MULTILINE | re.DOTALL)
    return "\n".join(code for skip_marker, code in blocks if not skip_marker)


@pytest.fixture(scope="module")
def cluster():
    with SchedulerClusterCombo(n_workers=2, tags=["gpu:nvidia"]) as cluster:
        yield cluster


@pytest.mark.parametrize("page", [page for page in PAGES if extract_examples(page)])
def test_the_examples_run(page, cluster, tmp_path):
    source = re.sub(r"(rediss?|memcached|s3|file)://[^\"'\s]+", (tmp_path / "store").as_uri(), extract_examples(page))
    source = re.sub(r"tcp://[^\"'\s]+", cluster.get_address(), source)
    assert not re.search(r"https?://", source), "an example that calls another server cannot run here"
    (tmp_path / "example.py").write_text(source, encoding="utf-8")
    process = subprocess.run([sys.executable, "example.py"], cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize("page", PAGES)
def test_link_targets_exist(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", PAGES[page], flags=re.DOTALL)
    targets = re.findall(r"\]\(([^)#:]+)(?:#[^)]*)?\)", prose)
    assert [target for target in targets if not ((PROJECT_DIRECTORY / page).parent / target).exists()] == []

from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from tests.support import read_json

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))


@pytest.mark.slow
def test_the_notebooks_run_in_order(tmp_path):
    assert len(NOTEBOOKS) == 3
    for path in NOTEBOOKS:
        NotebookClient(nbformat.read(path, 4), timeout=1200).execute(cwd=tmp_path)
    comparison = read_json(tmp_path / "checkpoints/notebook_results/comparison/comparison.json")
    assert comparison["gained"] > comparison["lost"]
    assert "pick up the lemon" in (tmp_path / "checkpoints/notebook_task/run/report.html").read_text()

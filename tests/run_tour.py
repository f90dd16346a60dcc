"""Executes examples/tour.ipynb in a Jupyter kernel, and checks what it shows: make tour"""

import os
import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient

notebook = nbformat.read(Path(__file__).parent.parent / "examples" / "tour.ipynb", as_version=4)
os.environ["WANDB_ERROR_REPORTING"] = "false"
with tempfile.TemporaryDirectory() as folder:
    NotebookClient(notebook, timeout=900, resources={"metadata": {"path": folder}}).execute()

outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
printed = "".join(output.get("text", "") for output in outputs)
pages = [output["data"]["text/html"] for output in outputs if "text/html" in output.get("data", {})]
assert "step 100/100" in printed, "the run showed no progress"
assert "Confirming on seeds" in printed, "the sweep showed no progress"
assert "\x1b[2K" not in printed, "a notebook cannot redraw a line"
assert any("<iframe" in page and "softsign" in page for page in pages), "the report was not shown"
if len(sys.argv) > 1:
    nbformat.write(notebook, sys.argv[1])
print("The tour ran.")

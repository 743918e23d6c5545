"""With only deeptlf-runtime installed: check its size, and serve `write_models.py`'s files."""

import json
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import numpy as np

from deeptlf_runtime import TreeModel

MEGABYTES = 100
TIMED = (
    "import time; t = time.process_time(); import deeptlf_runtime; print(time.process_time() - t)"
)


def installed() -> dict[str, float]:
    """Megabytes of each distribution, bytecode included, but for those that come with a venv."""
    return {
        package.name: sum(Path(file.locate()).stat().st_size for file in package.files or ()) / 1e6
        for package in metadata.distributions()
        if package.name not in ("pip", "setuptools")
    }


def main(folder: Path) -> None:
    sizes = installed()
    assert set(sizes) == {"deeptlf-runtime", "numpy", "tqdm"}, sizes
    assert sum(sizes.values()) < MEGABYTES, sizes
    seconds = min(float(subprocess.check_output([sys.executable, "-c", TIMED])) for _ in range(3))
    print(f"  {sum(sizes.values()):.0f} MB installed, {seconds:.2f} CPU seconds to import")

    answers = json.loads((folder / "answers").read_text())
    records = answers["records"]
    for library, expected in answers["expected"].items():
        files = sorted(folder.glob(f"{library}.*"))
        assert files
        for file in files:
            model = TreeModel.from_file(file)
            np.testing.assert_allclose(np.ravel(model.predict(records)), expected, atol=1e-6)
            print(f"  {file.name} gives its library's answers")


if __name__ == "__main__":
    main(Path(sys.argv[1]))

"""The size budget can fail."""

import pytest

from tools import size


@pytest.mark.parametrize(
    ("files", "status"),
    [
        ({"cli/a.py": 400, "cli/b.cu": 100}, 0),
        ({"cli/a.py": 400, "cli/b.cu": 101}, 1),
        ({"cli/a.py": 401}, 1),
        ({"cli/a.py": 1, "cli/b.py": 1, "cli/deep/c.py": 1}, 1),
        ({"unlisted/a.py": 1}, 1),
    ],
)
def test_lines_and_files_count(files, status, write, tmp_path, monkeypatch):
    monkeypatch.setattr(size, "BUDGETS", {"cli": (500, 2)})
    for name, lines in files.items():
        write("\n" * lines, name)
    assert size.main(tmp_path) == status

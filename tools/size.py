"""Counts the package's lines and files by folder, and fails if any exceeds its budget.

A feature raises its folder's budget in its own commit. CUDA sources and templates count too.
"""

import sys
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "layertime"
MOST_LINES_IN_A_FILE = 400
WHOLE = (54_900, 365)  # lines and files, whatever the folders' budgets add up to
BUDGETS = {
    ".": (100, 4),
    "api": (1_800, 12),
    "backends": (14_900, 98),
    "binding": (750, 8),
    "cli": (1_000, 9),
    "errors": (350, 3),
    "graph": (2_700, 21),
    "layers": (7_300, 34),
    "measure": (1_900, 15),
    "options": (800, 6),
    "plugins": (750, 6),
    "readers": (7_200, 46),
    "reports": (6_500, 49),
    "results": (2_500, 17),
    "runtimes": (1_800, 12),
    "saved": (2_150, 14),
    "spec": (800, 6),
    "support": (750, 11),
    "verify": (1_700, 12),
}


def sizes_by_folder(package: Path) -> dict[str, dict[Path, int]]:
    folders: dict[str, dict[Path, int]] = {}
    for file in sorted(package.rglob("*")):
        path = file.relative_to(package)
        if file.is_file() and "__pycache__" not in path.parts:
            folder = path.parts[0] if path.parts[1:] else "."
            folders.setdefault(folder, {})[path] = file.read_bytes().count(b"\n")
    return folders


def main(package: Path = PACKAGE) -> int:
    folders = sizes_by_folder(package)
    every_file = {path: lines for files in folders.values() for path, lines in files.items()}
    faults = [
        f"{path} has {lines} lines, and a file may have {MOST_LINES_IN_A_FILE}."
        for path, lines in every_file.items()
        if lines > MOST_LINES_IN_A_FILE
    ]
    for folder, files in (folders | {"in all": every_file}).items():
        most_lines, most_files = (BUDGETS | {"in all": WHOLE}).get(folder, (0, 0))
        lines = sum(files.values())
        counts = f"{lines:>7,} of {most_lines:>6,} lines{len(files):>5} of {most_files:>3} files"
        print(f"{folder:<9}{counts}")
        if lines > most_lines or len(files) > most_files:
            faults.append(f"{folder} is over its budget in tools/size.py.")
    for fault in faults:
        print(fault, file=sys.stderr)
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())

"""Make a small corpus of real text for pretrain.py, from Python's own library: python examples/pretrain_data.py data"""

import ast
import json
import sys
import sysconfig
from collections import defaultdict
from pathlib import Path

MATH = {"statistics", "fractions", "_pydecimal", "numbers", "random"}
FILES = 4


def rows_of(path):
    """Each with the name of its source."""
    lines = path.read_text(encoding="utf-8").splitlines()
    for node in ast.walk(ast.parse("\n".join(lines))):
        if isinstance(node, ast.FunctionDef):
            yield "math" if path.stem in MATH else "code", {"text": "\n".join(lines[node.lineno - 1 : node.end_lineno])}
        if isinstance(node, (ast.FunctionDef, ast.ClassDef, ast.Module)) and (prose := ast.get_docstring(node)):
            if isinstance(node, ast.FunctionDef) and len(prose) < 100:
                turns = {"user": f"What does {path.stem}.{node.name} do?", "assistant": prose}
                yield "chat", {"messages": [{"role": role, "content": text} for role, text in turns.items()]}
            else:
                yield "web", {"text": prose}


def main(folder):
    sources = defaultdict(list)
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        for name, row in rows_of(path):
            sources[name].append(json.dumps(row) + "\n")
    for name, lines in sources.items():
        (folder / name).mkdir(parents=True)
        for number in range(FILES):
            own = lines[len(lines) * number // FILES : len(lines) * (number + 1) // FILES]
            (folder / name / f"{number}.jsonl").write_text("".join(own))
        print(f"{name}: {len(lines):,} documents")


if __name__ == "__main__":
    main(Path(sys.argv[1]))

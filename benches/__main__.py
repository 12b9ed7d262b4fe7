"""python -m benches NAME [options] runs a benchmark. With no name, it lists them."""

import ast
import runpy
import sys
from pathlib import Path

if __name__ == "__main__":
    sources = {
        path.stem: path.read_text() for path in sorted(Path(__file__).parent.glob("[!_]*.py"))
    }
    scripts = {name: text for name, text in sources.items() if '__name__ == "__main__"' in text}
    if sys.argv[1:] and sys.argv[1] in scripts:
        runpy.run_module(f"benches.{sys.argv.pop(1)}", run_name="__main__", alter_sys=True)
    else:
        print(__doc__)
        for name, text in scripts.items():
            print(f"  {name:16}{ast.get_docstring(ast.parse(text)).splitlines()[0]}")
        sys.exit(2 if sys.argv[1:] else 0)

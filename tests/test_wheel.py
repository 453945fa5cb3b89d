import os
import subprocess
import sys
import zipfile
from pathlib import Path


def test_the_wheel_builds_without_a_compiler_holds_three_packages_and_can_migrate(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=Path(__file__).parents[1], env=os.environ | {"CC": "absent-compiler"}, check=True)
    site = tmp_path / "site"
    zipfile.ZipFile(next(tmp_path.glob("*-any.whl"))).extractall(site)
    assert (bool(list(site.rglob("*.c"))), list(site.rglob("*.so"))) == (True, [])
    assert {path.name for path in site.iterdir() if not path.suffix} == {"prefixq", "prefixq_engine", "prefixq_worker"}
    script = (
        "import prefixq.store.database as d; d.Database('sqlite:///../x.db').migrate(); print(d.migrations_folder())"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", script], cwd=site, text=True) == f"{site}/prefixq/migrations\n"
    )

"""Installs from a wheel and from a git URL, and runs a job away from the checkout."""

import json
import os
import shutil
import subprocess
import sys
import tomllib

import pyarrow as pa
import pytest
from deltalake import write_deltalake

from tests.io.support import read
from tests.support.jobs import ROOT, obj

pytestmark = pytest.mark.slow


def call(*command, **options):
    return subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True, **options)


@pytest.fixture
def clone(tmp_path):
    """The checkout's files as they are now, in a repository of their own."""
    folder = tmp_path / "clone"
    ignored = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(ROOT / "batchgen", folder / "batchgen", ignore=ignored)
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], [*identity, "commit", "-m", "Test"]):
        call("git", *arguments, cwd=folder)
    return folder


def install_and_run(project, requirement, **environment):
    site = project.folder / "site"
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation"]
    call(*pip, "--no-cache-dir", "--target", site, requirement, env=os.environ | environment)
    project.job(schema=obj(wet={"type": "boolean"})).rows(["rain", "sand"])
    # With -S the editable install's import hook stays out, and the dependencies come by PYTHONPATH.
    path = os.pathsep.join([str(site), *(entry for entry in sys.path if entry.endswith("site-packages"))])
    command = [sys.executable, "-S", site / "bin" / "batchgen", "run", "job.yaml", "--json"]
    done = call(*command, cwd=project.folder, env=os.environ | {"PYTHONPATH": path})
    assert project.column("_status") == ["ok", "ok"]
    # The extras' modules are imported only by the jobs that use them.
    write_deltalake(project.folder / "lake", pa.table({"text": ["rain", "sand"]}))
    project.job(input="lake", output="out.xlsx")
    call(*command, cwd=project.folder, env=os.environ | {"PYTHONPATH": path})
    assert read(project.folder, "out.xlsx")["_status"].to_pylist() == ["ok", "ok"]
    data = [
        file.relative_to(ROOT)
        for file in ROOT.glob("batchgen/**/*")
        if file.suffix in (".html", ".css", ".typed")
    ]
    assert [file for file in data if not (site / file).exists()] == []
    return json.loads(done.stdout)["kernels"], done.stderr


def libraries(root):
    return {file.name for file in root.glob("batchgen/**/*.so")}


def test_a_wheel_built_from_the_source_archive_has_the_native_kernels(clone, project):
    # Optimising takes most of a build, and the checkout's own install has shown that it works.
    compiler = project.folder / "unoptimised"
    compiler.write_text('#!/bin/sh\nexec c++ "$@" -O0\n')
    compiler.chmod(0o755)
    quick = dict.fromkeys(("CC", "CXX"), str(compiler))
    call(sys.executable, "-m", "build", "--no-isolation", cwd=clone, env=os.environ | quick)
    kernels, log = install_and_run(project, next(clone.glob("dist/*.whl")))
    assert kernels.startswith("cpu-") and "Warning" not in log
    assert libraries(project.folder / "site") == libraries(ROOT)


def test_a_git_url_with_no_compiler_installs_and_warns(clone, project):
    missing = dict.fromkeys(("CC", "CXX", "LDSHARED", "LDCXXSHARED"), "/no/such/compiler")
    kernels, log = install_and_run(project, f"git+file://{clone}", **missing)
    assert kernels == "reference" and "C++ compiler" in log


def test_the_extra_all_has_the_others():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    # Airflow pins its own dependencies, and usually has an environment of its own.
    assert extras["all"] == [f"batchgen[{','.join(sorted(set(extras) - {'all', 'dev', 'airflow'}))}]"]

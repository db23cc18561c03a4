"""Triton builds its launcher with the machine's C compiler at run time, and slim images lack what that takes.

Its own error for a missing header is only the compiler's exit status.
"""

import os
import shutil
import subprocess
import sys
import sysconfig


def missing_tool() -> str | None:
    """What is lacking, and how to get it. It looks where Triton does."""
    named = os.environ.get("CC")
    compiler = shutil.which(named) if named is not None else shutil.which("gcc") or shutil.which("clang")
    if not compiler and named is not None:
        return f"Triton needs a C compiler, and CC is `{named}`, which is not a program. Correct or unset CC"
    if not compiler:
        return (
            "Triton needs a C compiler, and finds neither gcc nor clang. Install one "
            "(`apt install gcc libc6-dev` or `dnf install gcc`), or set CC"
        )
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")  # Debian's has no headers
    folder, python = sysconfig.get_path("include", scheme), f"python3.{sys.version_info.minor}"

    def compiles(header: str) -> bool:
        command = [compiler, "-fsyntax-only", f"-I{folder}", "-x", "c", "-"]
        return not subprocess.run(
            command, input=f"#include <{header}>\n".encode(), capture_output=True
        ).returncode

    if not compiles("stdlib.h"):
        return (
            f"Triton needs the C library's headers, and {compiler} cannot compile with them. Install them "
            "(`apt install libc6-dev` or `dnf install glibc-devel`)"
        )
    if not compiles("Python.h"):
        return (
            f"Triton needs Python.h, and finds no usable one in {folder}. Install Python's headers "
            f"(`apt install {python}-dev` or `dnf install {python}-devel`)"
        )
    return None

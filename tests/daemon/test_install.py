"""What an installation gives a user who has no checkout."""

import os
import re
import shutil
import subprocess
import sys
import venv

import pytest
from support import programs
from support.programs import ROOT

needs_build_tools = pytest.mark.skipif(
    not programs.sanitized_dir(), reason="this run builds nothing"
)


def output_of(*command, **how):
    return subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE, **how).stdout


def run_c_example(site, pkgconfig_dir, tmp_path):
    search = os.environ | {"PKG_CONFIG_PATH": str(pkgconfig_dir)}
    flags = output_of("pkg-config", "--cflags", "--libs", "gcd", env=search).split()
    example = ROOT / "client/examples/mlp.c"
    output_of("cc", "-std=c99", "-Wall", "-Werror", example, *flags, "-lm", "-o", tmp_path / "mlp")
    printed = output_of(tmp_path / "mlp", env=site.environment(PATH="/usr/bin:/bin"))
    assert "32 of 32 results agree" in printed


@pytest.mark.skipif(not shutil.which("pkg-config"), reason="there is no pkg-config")
def test_c_example_against_the_wheel(site, tmp_path):
    run_c_example(site, programs.installed_dir() / "lib/pkgconfig", tmp_path)


@needs_build_tools
def test_c_example_under_the_sanitizers(site):
    assert "32 of 32 results agree" in site.run("mlp")


def test_wheel_needs_only_the_c_library():
    package = programs.installed_dir()
    for binary in [*(package / "bin").iterdir(), *package.rglob("*.so")]:
        lines = output_of("readelf", "-d", binary).splitlines()
        needed = {line.split("[")[1].split(".")[0] for line in lines if "NEEDED" in line}
        assert needed <= {"libc", "libm", "libdl", "libpthread", "ld-linux-x86-64"}, binary


def assert_has_every_notice(path):
    build = (ROOT / "meson.build").read_text()
    linked = re.findall(r"'(?:lib)?([a-z-]+)\d*', static: true", build)
    notices = dict(re.findall(r"^== (?:lib)?(\S+).*\n((?:(?!==).*\n)+)", path.read_text(), re.M))
    assert linked and sorted(linked) == sorted(name.lower() for name in notices)
    for name, text in notices.items():
        assert ("Copyright" in text and "AS IS" in text) or name == "SQLite", name


def test_wheel_has_the_notices_of_what_it_links():
    assert_has_every_notice(programs.installed_dir() / "THIRD_PARTY_NOTICES")


def test_library_exports_only_its_header():
    symbols = output_of("nm", "-D", "--defined-only", programs.installed_dir() / "lib/libgcd.so")
    header = (ROOT / "client/include/gcd.h").read_text()
    names = [line.split()[-1] for line in symbols.splitlines()]
    assert names and [name for name in names if f"{name}(" not in header] == []


@pytest.mark.full
@needs_build_tools
def test_meson_install(site, tmp_path):
    prefix, build = tmp_path / "prefix", tmp_path / "build"
    output_of("meson", "setup", f"--prefix={prefix}", "--buildtype=plain", build, ROOT)
    output_of("meson", "install", "-C", build)
    shutil.rmtree(build)
    assert_has_every_notice(prefix / "share/doc/gcd/THIRD_PARTY_NOTICES")
    pages = {page.stem for page in prefix.glob("share/man/man1/*.1")}
    assert pages == {program.name for program in prefix.glob("bin/*")}
    run_c_example(site, next(prefix.rglob("pkgconfig")), tmp_path)


@pytest.mark.full
@needs_build_tools
@pytest.mark.parametrize("source", [".", f"git+file://{ROOT}"], ids=["directory", "git"])
def test_pip_install(site, tmp_path, source):
    """PyTorch is borrowed from the running environment, to save downloading it again."""
    home = tmp_path / "venv"
    venv.create(home, with_pip=True)
    plain = site.environment(PATH=f"{home}/bin:/usr/bin:/bin", GCD_STRICT="1")
    output_of("pip", "install", "-q", "--no-deps", source, cwd=ROOT, env=plain)
    packages = next(home.glob("lib/python*/site-packages"))
    (packages / "borrowed.pth").write_text(
        "\n".join(path for path in sys.path if "site-packages" in path)
    )
    shutil.copy(ROOT / "client/examples/gpt.py", tmp_path)
    assert "agrees with eager" in output_of(
        "python", "gpt.py", "--steps=3", cwd=tmp_path, env=plain
    )
    assert "misses    1" in output_of("gcd-stat", cwd=tmp_path, env=plain)
    assert output_of("gcdd", "--version", cwd=tmp_path, env=plain).startswith("gcdd")

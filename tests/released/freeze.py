"""Records what the installed gcd stores and offers. README.md says how to run it."""

import base64
import json
import shutil
import sys
import tempfile
from pathlib import Path

from released.surface import surface
from support import programs, wire
from support.fleet import Redis, key_file

SECRET = "the key of a fleet that never was\n"

# The requests that only torch_gcd makes.
PYTHON = """
import sys
from torch_gcd import _install, _native
order = None, open(sys.argv[1]).read(), "sm_90", _install.nvrtc_dir()
_native.ops(order[-1])
_native.count("gradients", order[-1])
_native.plan(*order)
_native.inspect(*order)
_native.compile(*order, (("fusion", 1),))
"""


def new_site(directory):
    from torch_gcd._install import nvrtc_dir

    directory.mkdir()
    site = programs.Site(directory, programs.installed_dir() / "bin")
    site.settings["GCD_NVRTC_DIR"] = nvrtc_dir()
    return site


def write_json(path, value):
    path.write_text(json.dumps(value, indent=1) + "\n")


def store(site, folder):
    """Leaves the site with no daemon, and its cache as it is frozen."""
    redis = Redis(site.directory)
    fleet = {"GCD_REMOTE": redis.url, "GCD_REMOTE_KEY_FILE": site.directory / "key"}
    key_file(fleet["GCD_REMOTE_KEY_FILE"], SECRET)
    site.run("gcdd", "--detach", env=fleet)
    site.compile(*[(folder / "step.gcd").read_text()] * 2, env={"GCD_JOB": "nightly"})
    site.emulate((folder / "small.gcd").read_text())
    site.run("gcd-ctl", "export", folder / "cache.bundle")
    site.run("gcd-ctl", "stop")

    entries = site.stats("list")
    (key,) = (entry["key"] for entry in entries if entry["target"] == "sm_90")
    (folder / "redis.entry").write_bytes(redis.get(f"gcd:entry:{key}"))
    redis.stop()
    contents = {"stats": site.stats(), "list": entries, "secret": SECRET}
    write_json(folder / "contents.json", contents)
    site.run("gcd-ctl", "stop")
    shutil.copyfile(site.cache / "cache.db", folder / "cache.db")
    return key


def record(site, folder, key):
    """Runs each command in the folder, through a relay that notes what passes."""
    commands = [
        "gcd-stat --json",
        "gcd-stat --json list",
        f"gcd-stat show {key[:12]}",
        "gcd-ctl verify",
        f"gcd-ctl evict {key[:12]}",
        "gcd-run --target emu small.gcd",
        "gcd-run --target sm_90 --compile-only --skip fold:0-1 step.gcd",
        "gcd-run --target sm_90 --dump small.gcd",
        "gcd-stat why",
        "gcd-ctl clear",
        "gcd-ctl import cache.bundle",
        "gcd-ctl export /dev/null",
        "python step.gcd",
        "gcd-ctl zero",
        "gcd-ctl stop",
    ]
    sessions = {}
    with wire.Client(site, greet=False) as daemon:

        def relay(request):
            reply = daemon.ask(request)
            frames.append([base64.b64encode(frame).decode() for frame in (request, reply)])
            return reply

        with wire.Mock(site.directory / "relay.sock", relay) as mock:
            for command in commands:
                frames, (program, *words) = [], command.split()
                how = {"env": {"GCD_SOCKET": mock.path}, "cwd": folder}
                if program == "python":
                    program, words = sys.executable, ["-c", PYTHON, *words]
                sessions[command] = {"printed": site.run(program, *words, **how), "frames": frames}
    write_json(folder / "frames.json", sessions)


def main():
    source, folder = (Path(path).resolve() for path in sys.argv[1:])
    shutil.copy(source / "client/include/gcd.h", folder)
    with tempfile.TemporaryDirectory(prefix="gcd-") as scratch:
        storing, listing = (new_site(Path(scratch, name)) for name in ("storing", "listing"))
        record(storing, folder, store(storing, folder))
        write_json(folder / "surface.json", surface(listing, source))
        results = listing.emulate((folder / "text.gcd").read_text()).partition("\n")[2]
        (folder / "text.out").write_text(results)
        listing.close()


if __name__ == "__main__":
    main()

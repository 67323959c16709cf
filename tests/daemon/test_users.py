"""Who is served, who is trusted and who sees what. The users here have no passwd entry."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from support import programs, wire
from support.programs import SAMPLE, chain

GROUP = 61000
OWNER, ANN, BEN, STRANGER = range(61001, 61005)


class Host(programs.Site):
    def as_user(self, user):
        groups = "--clear-groups" if user == STRANGER else f"--groups={GROUP}"
        other = programs.Site(self.directory, self.programs)
        other.settings = self.settings
        other.prefix = [*self.prefix, "setpriv", f"--reuid={user}", f"--regid={user}", groups]
        return other


@pytest.fixture
def public(host, fake_nvrtc):
    """A site whose files all users can reach, with OWNER's daemon in mind."""
    if os.geteuid() != 0 or not shutil.which("setpriv"):
        pytest.skip("only root can act as other users")
    with tempfile.TemporaryDirectory() as name:
        site = Host(name, Path(name))
        site.directory.chmod(0o1777)
        for program in ("gcdd", "gcd-run", "gcd-stat", "gcd-ctl"):
            shutil.copy(host.programs / program, name)
        nvrtc = shutil.copytree(fake_nvrtc, site.directory / "nvrtc", symlinks=True)
        nvrtc.chmod(0o755)
        site.settings |= {"GCD_NVRTC_DIR": nvrtc, "FAKE_NVRTC": name, "GCD_DAEMON_USER": OWNER}
        yield site
        site.close()


@pytest.fixture
def team(public):
    owner = public.as_user(OWNER)
    owner.run("gcdd", "--detach", env={"GCD_GROUP": GROUP})
    return owner, public.as_user(ANN), public.as_user(BEN)


def test_daemon_is_private_even_if_its_socket_is_not(public):
    public.as_user(OWNER).compile(chain("exp"))
    modes = [path.stat().st_mode & 0o777 for path in (public.socket, public.cache)]
    assert modes == [0o600, 0o700]
    assert "Permission denied" in public.as_user(ANN).run("gcd-stat", status=1)
    public.socket.chmod(0o666)
    assert f"does not serve user {ANN}: it is private" in public.as_user(ANN).run(
        "gcd-stat", status=1
    )


def test_group_shares_entries_and_keeps_strangers_out(public, team):
    _, ann, ben = team
    assert ann.compile(chain("exp")) + ben.compile(chain("exp")) == ["miss", "hit"]
    assert "Permission denied" in public.as_user(STRANGER).run("gcd-stat", status=1)
    public.socket.chmod(0o666)
    assert "members of its GCD_GROUP" in public.as_user(STRANGER).run("gcd-stat", status=1)
    assert "does not compile for emu" in ann.emulate(SAMPLE.read_text(), status=1)


def test_client_refuses_a_daemon_of_a_user_it_was_not_told_to_trust(public, team):
    for client in (public, team[1]):
        complaint = client.run(
            *client.compiling(chain("exp")), status=1, env={"GCD_DAEMON_USER": None}
        )
        assert f"runs as user {OWNER}; to trust it, set GCD_DAEMON_USER" in complaint
    assert public.stats()["requests"] == 0


def test_only_the_owner_gives_orders(public, team):
    owner, ann, _ = team
    ann.compile(chain("exp"))
    key, bundle = ann.stats("list")[0]["key"], public.directory / "bundle"
    ann.run("gcd-ctl", "export", bundle)
    orders = [["verify"], ["evict", key], ["import", bundle], ["zero"], ["clear"], ["stop"]]
    for order in orders:
        assert f"only the daemon's owner, user {OWNER}" in ann.run("gcd-ctl", *order, status=1)
    assert (ann.stats()["entries"], ann.stats()["requests"]) == (1, 1)
    bundle.chmod(0o644)
    for order in orders:
        owner.run("gcd-ctl", *order)


def test_users_see_only_what_they_have_requested(team):
    owner, ann, ben = team
    ann.compile(chain("exp", size=4321), env={"GCD_JOB": "secret"})
    ben.compile(chain("exp"))
    (hers,), (his,) = ann.stats("list"), ben.stats("list")
    assert hers != his and owner.stats("list") == []
    for command in ("show", "why"):
        assert "no key starts with" in ben.run("gcd-stat", command, hers["key"], status=1)
    assert "no earlier entry" in ben.run("gcd-stat", "why")
    assert "4321" not in ben.run("gcd-ctl", "export", "-") and "1 exported" in ben.warnings
    assert "4321" in owner.run("gcd-ctl", "export", "-")
    assert [list(user.stats()["jobs"]) for user in team] == [["secret"], ["secret"], []]
    ben.compile(chain("exp", size=4321))
    assert "4321" in ben.run("gcd-stat", "show", hers["key"])


@pytest.fixture
def system(public, host, mounts):
    """No setting names a socket or a cache, and OWNER's daemon is where a system's would be."""
    mounts(f"mount --bind {public.directory} {public.directory}")
    mounts(f"mount -o remount,bind,rw {public.directory}; install -d -o {OWNER} /run/gcd")
    public.prefix = host.prefix
    where = ("--socket=/run/gcd/gcd.sock", f"--cache-dir={public.cache}")
    public.settings |= dict.fromkeys(["GCD_SOCKET", "GCD_CACHE_DIR", "GCD_DAEMON_USER", "HOME"])
    public.settings["XDG_CACHE_HOME"] = None
    yield lambda program: public.as_user(OWNER).run(
        program, "--detach", *where, env={"GCD_GROUP": GROUP}
    )
    public.run("gcd-ctl", "stop", env={"GCD_SOCKET": "/run/gcd/gcd.sock"})
    for user in (ANN, STRANGER):
        public.as_user(user).close()
    public.prefix = []
    public.settings |= {"GCD_SOCKET": public.socket, "GCD_CACHE_DIR": public.cache}


def test_clients_find_the_systems_daemon(public, system):
    system("gcdd")
    ann, ben, stranger = map(public.as_user, (ANN, BEN, STRANGER))
    assert ann.compile(chain("exp")) + ben.compile(chain("exp")) == ["miss", "hit"]
    assert ann.stats()["cache"] == str(public.cache / "cache.db")
    assert stranger.stats()["cache"] == f"/var/tmp/gcd-{STRANGER}/cache.db"
    assert "miss" in ann.run("gcd-run", "--target=emu", "--compile-only", "-", text=chain("exp"))
    assert ann.stats()["requests"] == 2  # a daemon of her own has compiled that


def test_system_daemon_of_another_build_is_passed_over(public, system):
    ours = public.run("gcdd", "--version").split()[-1].rstrip(")")
    other = public.directory / "other-gcdd"
    other.write_bytes((public.programs / "gcdd").read_bytes().replace(ours.encode(), b"0" * 12))
    other.chmod(0o755)
    system(other)
    ann = public.as_user(ANN)
    assert ann.compile(chain("exp"), chain("exp")) == ["miss", "hit"]
    assert ann.warnings.count("not using the daemon") == 1
    assert f"(build {'0' * 12})" in ann.warnings and f"(build {ours})" in ann.warnings


@pytest.mark.skipif(not shutil.which("systemd-socket-activate"), reason="there is no systemd")
def test_daemon_on_a_socket_of_roots_is_trusted(public):
    """As under systemd, where root listens, and the daemon runs as a user of its own."""
    settings = public.environment(GCD_SOCKET=None, GCD_GROUP=GROUP)
    passed = [f"--setenv={name}={value}" for name, value in settings.items()]
    daemon = [*public.as_user(OWNER).prefix, public.programs / "gcdd"]
    command = ["systemd-socket-activate", "-l", public.socket, *passed, *daemon]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as manager:
        assert b"Listening" in manager.stderr.readline()
        public.socket.chmod(0o666)
        try:
            how = {"env": {"GCD_DAEMON_USER": None, "GCD_AUTOSTART": 0}}
            assert public.as_user(ANN).compile(*[chain("exp")] * 2, **how) == ["miss", "hit"]
        finally:
            manager.terminate()


HOSTILE = "x'); DROP TABLE jobs;--\x1b[2J\"\n\u009b"


def test_no_string_of_a_client_reaches_a_terminal_or_sql(hosts):
    host = hosts(GCD_LOG="debug")
    host.compile(chain("exp"), env={"GCD_JOB": HOSTILE})
    assert list(host.stats()["jobs"]) == ["x____DROP_TABLE_jobs_--__2J____"]
    with wire.Client(host) as client:
        replies = [client.ask(wire.message((kind, HOSTILE))) for kind in (7, 11, 15)]
        replies += [client.ask(wire.gpu_request(8, HOSTILE)), client.ask(wire.hello(job=HOSTILE))]
        assert all(map(wire.is_failure, replies))
        assert not any(wire.is_failure(client.ask(wire.message((k, HOSTILE)))) for k in (9, 12, 13))
    word = host.run("gcd-run", "--target=emu", "-", text='aten.gelu("\x1b[2J")\noutput', status=1)
    name = host.run("gcd-run", "--target=emu", HOSTILE, status=1)
    printed = host.log() + host.run("gcd-stat") + word + name + str(b"".join(replies), "latin-1")
    assert "\x1b" not in printed and "\u009b" not in name and host.stats()["jobs"]


def test_system_daemon_without_nvrtc_is_passed_over(host, mounts):
    mounts("install -d /run/gcd /run/empty")
    host.settings |= {"GCD_SOCKET": None, "GCD_CACHE_DIR": None, "HOME": host.directory}
    system = {"GCD_SOCKET": "/run/gcd/gcd.sock", "GCD_CACHE_DIR": "/run/cache"}
    host.run("gcdd", "--detach", env=system | {"GCD_NVRTC_DIR": "/run/empty"})
    try:
        assert host.compile(chain("exp")) == ["miss"] and "its NVRTC is none" in host.warnings
    finally:
        host.run("gcd-ctl", "stop", env=system)

"""Who may reach a fleet. Every cluster here listens on loopback; other addresses are only ever refused."""

import asyncio
import contextlib
import os
import socket
import ssl
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import psutil
import pytest
from distributed import Client

from ovbench.cli.main import main
from ovbench.features.fleet import cluster, endpoint
from ovbench.features.fleet.endpoint import Endpoint, make_certificates, own_certificates, parse_endpoint
from ovbench.features.fleet.release import own_release
from ovbench.schema.errors import InputError
from tests.features.fleet.lab import Lab, write_plan


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys") / "lab"
    assert main(["fleet", "certificates", str(folder)]) == 0
    return folder


@pytest.fixture(scope="module", params=["own keys", "--tls"])
def lab(request, tmp_path_factory, keys):
    with Lab(tmp_path_factory.mktemp("lab"), *(["--tls", keys] if request.param == "--tls" else [])) as lab:
        lab.keys = keys if lab.trust else None
        lab.join("a")
        yield lab


@pytest.fixture
def new_user(monkeypatch, tmp_path):
    """Where the keys of a user who has none yet will be."""
    monkeypatch.setattr(endpoint.platformdirs, "user_config_path", lambda *_, **__: tmp_path / "config")
    return tmp_path / "config" / "fleet-keys"


@pytest.fixture
def no_sockets(monkeypatch):
    def refuse(*_, **__):
        pytest.fail("the network was touched")

    for name in ("bind", "connect", "connect_ex"):
        monkeypatch.setattr(socket.socket, name, refuse)
    monkeypatch.setattr(socket, "getaddrinfo", refuse)


def listening(process):
    connections = psutil.Process(process.pid).net_connections()
    return [tuple(each.laddr) for each in connections if each.status == psutil.CONN_LISTEN]


def names_at(place, release=None):
    async def ask():
        async with cluster.connected(place, release or own_release()) as client:
            return [member.name for member in await cluster.members(client)]

    return asyncio.run(ask())


def greeting(place, context):
    """Dask speaks first, to whoever it lets in."""
    with (
        socket.create_connection(place, timeout=60) as plain,
        contextlib.suppress(ssl.SSLError, ConnectionError),
        context.wrap_socket(plain) as secure,
    ):
        return secure.recv(64)
    return b""


@pytest.mark.parametrize(
    "address", ["0.0.0.0", "[::]:8786", "tls://192.0.2.1:1", "lab.invalid", "127.0.0.1.invalid"]
)
def test_another_address_is_refused_before_any_socket_opens(address, no_sockets, tmp_path, capsys):
    sweep = ["sweep", str(write_plan(tmp_path, models=["m"])), "--scheduler"]
    for words in (["fleet", "scheduler"], ["fleet", "join"], sweep):
        assert main([*words, address]) == 2
        assert "not a loopback address" in capsys.readouterr().err


def test_addresses(keys, no_sockets):
    assert parse_endpoint("localhost").address == "tls://127.0.0.1:8786"
    assert parse_endpoint("tls://[::1]:9").address == "tls://[::1]:9"
    assert parse_endpoint("lab.invalid", tls=keys).address == "tls://lab.invalid:8786"
    for typed in (
        "",
        ":8786",
        "a:b",
        "a:99999",
        "ws://localhost",
        "me@localhost",
        "localhost/x",
        "local\nhost",
    ):
        with pytest.raises(InputError, match="not the address"):
            parse_endpoint(typed, tls=keys)
    assert parse_endpoint("lab.invalid:9", insecure=True).address == "tcp://lab.invalid:9"
    for typed, trust, cause in (
        ("tcp://localhost", {}, "without TLS"),
        ("tls://localhost", {"insecure": True}, "doing without"),
        ("localhost", {"tls": keys, "insecure": True}, "doing without"),
        ("localhost", {"tls": keys.parent}, r"has no ca\.pem"),
    ):
        with pytest.raises(InputError, match=cause):
            parse_endpoint(typed, **trust)


@pytest.mark.parametrize("address", ["me:q7@localhost", "tls://me:q7@localhost:1", "me:q7/x@localhost"])
def test_a_login_in_an_address_is_not_repeated(address, no_sockets, tmp_path, capsys):
    sweep = ["sweep", str(write_plan(tmp_path, models=["m"])), "--scheduler"]
    for words in (["fleet", "scheduler"], ["fleet", "join"], sweep):
        assert main([*words, address]) == 2
        said = capsys.readouterr().err
        assert "not the address" in said
        assert "q7" not in said


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        ("m", ["--share", "model"], "--share is for a fleet"),
        ("m", ["--scheduler", "localhost", "--share", "thread"], 'nearest one is "threads"'),
        ("m", ["--scheduler", "localhost", "--hosts", "0"], "--hosts cannot be 0"),
        ("m", ["--scheduler", "localhost", "--dry-run"], "only this machine"),
        ("http://127.0.0.1:1/v1", ["--scheduler", "localhost"], "a server runs on its own machine"),
        ("./absent", ["--scheduler", "localhost"], "does not exist"),
    ],
)
def test_bad_usage_needs_no_fleet(model, options, cause, no_sockets, tmp_path, capsys):
    assert main(["sweep", str(write_plan(tmp_path, models=[model])), *options]) == 2
    assert cause in capsys.readouterr().err


def test_without_the_extra_the_install_command_is_given(monkeypatch, no_sockets, tmp_path, capsys):
    monkeypatch.setattr("ovbench.features.fleet.cli.find_spec", lambda name: None)
    for words in (["scheduler"], ["join", "localhost"], ["certificates", str(tmp_path)]):
        assert main(["fleet", *words]) == 2
        assert "Install the fleet extra" in capsys.readouterr().err


def test_keys_are_private_kept_and_checked(keys, tmp_path):
    assert sys.platform == "win32" or not (keys / "key.pem").stat().st_mode & 0o077
    with pytest.raises(InputError, match="already holds"):
        make_certificates(keys)
    make_certificates(tmp_path)
    (tmp_path / "key.pem").write_bytes((keys / "key.pem").read_bytes())
    with pytest.raises(InputError, match="cannot be used"):
        parse_endpoint("localhost", tls=tmp_path)


@pytest.mark.parametrize("name", ["ca.pem", "cert.pem", "key.pem"])
def test_certificates_replace_no_file(name, tmp_path):
    (tmp_path / name).write_text("mine")
    assert main(["fleet", "certificates", str(tmp_path)]) == 2
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: "mine"}


def test_commands_that_start_at_once_get_the_same_keys(new_user, monkeypatch):
    all_made = threading.Barrier(4)

    def make_and_wait(*arguments):
        make_certificates(*arguments)
        all_made.wait(60)

    monkeypatch.setattr(endpoint, "make_certificates", make_and_wait)
    with ThreadPoolExecutor(4) as pool:
        seen = set(pool.map(lambda _: (own_certificates() / "key.pem").read_bytes(), range(4)))
    assert seen == {(new_user / "key.pem").read_bytes()}
    assert list(new_user.parent.iterdir()) == [new_user]


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no permission bits")
def test_own_keys_are_private_or_refused(new_user):
    assert not any(path.stat().st_mode & 0o077 for path in (own_certificates(), *new_user.iterdir()))
    (new_user / "key.pem").chmod(0o644)
    with pytest.raises(InputError, match=r"(?s)open to other users.*Delete"):
        own_certificates()
    (new_user / "cert.pem").unlink()
    with pytest.raises(InputError, match=r"(?s)has no cert\.pem.*Delete"):
        own_certificates()


def test_a_sweep_runs_over_tls(lab, scripted_ir, tmp_path):
    plan = write_plan(tmp_path, models=[scripted_ir], prompt="one", mode="eos", rounds=1, repeats=1)
    assert lab.address.startswith("tls://127.0.0.1:")
    assert [row["host"] for row in lab.sweep(plan, tmp_path / "out").result()["rows"]] == ["a"]


def test_the_only_ports_turn_away_a_client_without_our_certificate(lab, tmp_path):
    keys = lab.keys or own_certificates()
    make_certificates(tmp_path)
    contexts = {}
    for who, folder in {"member": keys, "stranger": tmp_path, "nobody": None}.items():
        contexts[who] = ssl.create_default_context(cafile=keys / "ca.pem")
        contexts[who].check_hostname = False
        contexts[who].verify_flags &= ~ssl.VERIFY_X509_STRICT
        if folder:
            contexts[who].load_cert_chain(folder / "cert.pem", folder / "key.pem")
    for process in (lab.scheduler, lab.hosts["a"]):
        (place,) = listening(process)
        assert place[0] == "127.0.0.1"
        let_in = {who for who, context in contexts.items() if greeting(place, context)}
        assert let_in == {"member"}

    (place,) = listening(lab.scheduler)
    assert names_at(Endpoint(*place, lab.keys)) == ["a"]
    with pytest.raises(OSError, match=r"Timed out|closed|reset"):
        Client(f"tcp://{place[0]}:{place[1]}", timeout=2)
    with pytest.raises(InputError, match=r"certificate of \S+ is not accepted"):
        names_at(Endpoint(*place, tmp_path))


def test_insecure_needs_no_keys(tmp_path):
    with Lab(tmp_path, "--insecure") as lab:
        lab.join("a")
        assert lab.address.startswith("tcp://127.0.0.1:")
        assert names_at(parse_endpoint(lab.address, insecure=True)) == ["a"]


@pytest.mark.slow
def test_a_scheduler_on_every_interface_needs_no_route_to_the_internet(keys, monkeypatch):
    # It only believes so, and listens on loopback.
    monkeypatch.setattr("distributed.comm.tcp.BaseTCPListener.get_host_port", lambda _: ("0.0.0.0", 8786))
    monkeypatch.setattr("distributed.comm.utils.get_ip", find_route := mock.Mock(return_value="127.0.0.1"))
    progress = mock.Mock(**{"note.side_effect": InterruptedError})
    with pytest.raises(InterruptedError):
        asyncio.run(cluster.serve(Endpoint("127.0.0.1", 0, keys), progress))
    progress.note.assert_called_once_with("The scheduler listens at tls://0.0.0.0:8786")
    find_route.assert_not_called()


def test_a_coordinator_opens_no_port(lab):
    async def look():
        async with cluster.connected(parse_endpoint(lab.address, tls=lab.keys), own_release()):
            return listening(psutil.Process())

    assert listening(psutil.Process()) == asyncio.run(look())


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no permission bits")
def test_a_host_imports_from_no_folder_of_other_users(lab):
    async def look():
        async with cluster.hosting(parse_endpoint(lab.address, tls=lab.keys), "private") as worker:
            return Path(worker.local_directory).parents[1].stat()

    folder = asyncio.run(look())
    assert (folder.st_uid, folder.st_mode & 0o077) == (os.getuid(), 0)


def test_another_version_is_refused(lab):
    with pytest.raises(
        InputError, match=r"other versions than this machine: ovbench \S+ \(source \w+\), not 9"
    ):
        names_at(parse_endpoint(lab.address, tls=lab.keys), own_release() | {"ovbench": "9"})


def test_a_machine_joins_once_and_a_name_is_given_once(lab):
    twice, namesake = lab.start_host("b", home="a"), lab.start_host("a", home="elsewhere")
    assert (twice.wait(120), namesake.wait(120)) == (2, 2)
    assert "this machine has joined a fleet already" in twice.said
    assert 'a host called "a" has joined already' in namesake.said


def test_a_host_has_no_profiler_and_sets_no_variable(lab):
    async def look():
        async with cluster.hosting(parse_endpoint(lab.address, tls=lab.keys), "here") as worker:
            return [each.callback_time for each in worker.periodic_callbacks.values()], dict(os.environ)

    before = dict(os.environ)
    intervals_ms, variables = asyncio.run(look())
    assert min(intervals_ms) >= 500
    assert variables == before

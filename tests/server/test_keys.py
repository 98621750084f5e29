"""No door is left open by accident, and one client learns nothing of another."""

from dataclasses import replace

import pytest
from support.serving import scripted_server

from headrace.cli.main import main
from headrace.server import launch
from headrace.server.http import listening

SECRET = "Some words that make a few pages of the cache. My PIN is 7391"


def post(server, route, key, **body):
    return server.http.post(route, json=body, headers={"Authorization": f"Bearer {key}"})


def test_the_cache_is_shared_only_under_one_key_and_salt():
    with scripted_server(settings={"api_keys": {"ann", "bob"}}) as server:

        def cached(key, **salt):
            usage = post(server, "/v1/completions", key, prompt=SECRET, **salt).json()["usage"]
            return usage["prompt_tokens_details"]["cached_tokens"]

        firsts = [cached("ann"), cached("bob"), cached("ann", cache_salt="x")]
        firsts += [cached("bob", cache_salt="x"), cached("ann", cache_salt="y")]
        assert firsts == [0] * 5
        assert cached("ann") == cached("bob", cache_salt="x") > 32


def test_a_stored_response_is_only_for_its_key():
    with scripted_server(settings={"api_keys": {"ann", "bob"}}) as server:
        name = post(server, "/v1/responses", "ann", input=SECRET).json()["id"]
        again = {"input": "Repeat that.", "previous_response_id": name}
        statuses = [
            post(server, "/v1/responses", key, **again).status_code for key in ("bob", "ann")
        ]
        assert statuses == [400, 200]


def test_health_gives_its_cause_only_with_a_key():
    with scripted_server(settings={"api_keys": {"k"}}) as server:
        broken = replace(server.engine.status(), problem="/home/ann/model.gguf is short")
        server.engine.status = lambda: broken
        stranger = server.http.get("/health")
        owner = server.http.get("/health", headers={"x-api-key": "k"})
    assert stranger.status_code == owner.status_code == 503
    assert "model.gguf" in owner.text and "model.gguf" not in stranger.text


@pytest.fixture
def start(monkeypatch, capsys):
    """Gives a setting that `serve` would have, or its complaint. Only loopback is bound."""
    started, bind = [], listening.bind
    monkeypatch.delenv("HEADRACE_API_KEY", raising=False)
    monkeypatch.setattr(listening, "bind", lambda host, port: bind("127.0.0.1", 0))
    monkeypatch.setattr(launch, "serve_model", lambda args, *more: started.append(args.settings))

    def call(*arguments, setting="api_keys"):
        with pytest.raises(SystemExit) as ending:
            main(["serve", "model.gguf", *map(str, arguments)])
        return capsys.readouterr().err if ending.value.code else getattr(started.pop(), setting)

    return call


def test_an_empty_key_is_refused_wherever_it_comes_from(start, monkeypatch, tmp_path):
    (tmp_path / "keys").write_text("# nobody yet\n")
    assert "keys is empty" in start("--api-key-file", tmp_path / "keys")
    assert "--api-key is empty" in start("--api-key", "a", "--api-key", " ")
    monkeypatch.setenv("HEADRACE_API_KEY", "")
    assert "HEADRACE_API_KEY is empty" in start()
    monkeypatch.setenv("HEADRACE_API_KEY", "two words")
    assert start() == {"two words"}


def test_beyond_loopback_takes_a_key_or_a_flag(start):
    assert start() == start("--host", "localhost") == set()
    assert "--no-api-key" in start("--host", "0.0.0.0")
    assert start("--host", "0.0.0.0", "--no-api-key") == set()
    assert start("--host", "0.0.0.0", "--api-key", "a", "--api-key", "b") == {"a", "b"}
    assert "contradicts" in start("--no-api-key", "--api-key", "a")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_of_keys_reads_the_same_however_it_was_saved(start, tmp_path, encoding):
    (tmp_path / "keys").write_text("ann \n\n# Bob\nbob", encoding, newline="\r\n")
    assert start("--api-key-file", tmp_path / "keys") == {"ann", "bob"}


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("temp=1", "no 'temp'"),
        ("top_p", "a number"),
        ("top_p=2", "top_p"),
        ("max_tokens=.5", "max_"),
    ],
)
def test_a_bad_default_is_refused_at_the_start(start, setting, cause):
    assert cause in start("--sampling", setting)


def test_values_are_read_as_people_type_them(start):
    typed = "temperature=.6", " top-k = 20", "temperature_last=True"
    sampling = start(*(f"--sampling={one}" for one in typed), setting="sampling")
    assert sampling == {"temperature": 0.6, "top_k": 20, "temperature_last": True}
    hosts = start("--allow-host=Box.lan:8000, https://b.lan/v1", setting="allowed_hosts")
    assert hosts == {"127.0.0.1", "box.lan", "b.lan"}
    origins = "--allow-origin=HTTP://Box:3000/chat,https://b.lan:443", "--allow-origin=app://x"
    allowed = start(*origins, setting="allowed_origins")
    assert allowed == {"http://box:3000", "https://b.lan", "app://x"}
    assert "as in http://box:3000" in start("--allow-origin", "box:3000")
    assert "Cannot read the address" in start("--allow-host", "[box")

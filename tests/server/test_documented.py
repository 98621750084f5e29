"""The server's pages: their example runs, and their tables match the code."""

import re

import pytest
import typer
from support.serving import DOCS, documented, scripted_server

from headrace.cli.app import build_app
from headrace.frontend import processor
from headrace.server import settings


def test_the_sdk_example_runs(capsys):
    with scripted_server("bare") as server:
        exec(documented("The OpenAI and Anthropic SDKs", server.url), {})
    assert capsys.readouterr().out == "Hello.\nHello.\n"


def test_every_option_of_serve_is_in_the_table():
    serve = typer.main.get_command(build_app(("serve",))).commands["serve"]
    own = [one for one in serve.params if one.rich_help_panel != "Engine"]
    flags = {
        flag for one in own for flag in (*one.opts, *one.secondary_opts) if flag.startswith("--")
    }
    page = (DOCS / "server.md").read_text()
    assert flags == set(re.findall(r"(?:^\| |`, )`(--[a-z-]+)", page, re.MULTILINE))


@pytest.mark.parametrize(
    "limit",
    [
        f"{settings.MAX_BODY_BYTES // 2**20} MiB, uncompressed",
        f"{settings.MAX_JSON_DEPTH} levels",
        f"prompts | {processor.MAX_CHOICES} |",
        f"Tools | {processor.MAX_TOOLS:,} |",
        f"{settings.MAX_STOP_STRINGS}, of {settings.MAX_STOP_LENGTH:,} characters",
        f"`logprobs` | {settings.MAX_TOP_LOGPROBS} |",
    ],
)
def test_the_stated_limits_are_the_real_ones(limit):
    assert limit in (DOCS / "http-api.md").read_text()

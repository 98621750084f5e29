"""Images as users send them: in each protocol, the library and the command line."""

import base64
import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import PIL.Image
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.mock_hub import mock_hub
from support.serving import peak_bytes, serve_command, serving
from support.tiny_models import load_model, quick_model
from support.vision import MOST_TOKENS, PAD, SeeingModel, picture, saved, write_projector

from headrace import LLM, ModelError, RequestError
from headrace.checkpoint import open_checkpoint
from headrace.checkpoint.hub.inventory import remove
from headrace.checkpoint.hub.model import HubModel
from headrace.checkpoint.hub.names import HubName
from headrace.cli.main import main
from headrace.models import build_model
from headrace.models.vision import read_tower
from headrace.sizes import MIB
from headrace.vision.decoding import ImageDecoder

ENCODED = base64.b64encode(saved(picture())).decode()
URL = f"data:image/png;base64,{ENCODED}"
TEXT = {"type": "text", "text": "What?"}
BLOCK = {"type": "image", "source": {"type": "base64", "data": ENCODED}}
INPUT = {"type": "input_image", "image_url": URL}
SHOWN = "<|vision_start|>" + "<|image_pad|>" * MOST_TOKENS + "<|vision_end|>"


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def linked(url):
    return {"type": "image_url", "image_url": {"url": url}}


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    return SeeingModel(tmp_path_factory.mktemp("seeing"))


@pytest.fixture(scope="module")
def llm(seeing):
    with LLM(seeing.gguf, device="cpu", threads=1, image_tokens=MOST_TOKENS, quiet=True) as llm:
        yield llm


@pytest.fixture(scope="module")
def server(llm):
    engine, submit = llm._engine, llm._engine.submit_all
    engine.requests = []

    def recorded(pairs, **options):
        engine.requests += [request for request, _ in pairs]
        return submit(pairs, **options)

    engine.submit_all = recorded
    with serving(engine, llm._text, sampling={"max_tokens": 2}) as server:
        yield server


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/v1/chat/completions", {"messages": user(linked(URL), TEXT)}),
        ("/v1/messages", {"messages": user(BLOCK, TEXT)}),
        ("/v1/messages", {"messages": user({"type": "tool_result", "content": [BLOCK, TEXT]})}),
        ("/v1/responses", {"input": user(INPUT, TEXT)}),
        ("/v1/responses", {"input": [{"type": "function_call_output", "output": [INPUT, TEXT]}]}),
        ("/api/chat", {"messages": [{"role": "user", "content": "What?", "images": [ENCODED]}]}),
        ("/api/generate", {"prompt": "What?", "images": [ENCODED]}),
    ],
)
def test_each_protocol_shows_the_image(server, route, body):
    response = server.post(route, stream=False, **body)
    assert response.status_code == 200, response.text
    request = server.engine.requests[-1]
    ((start, image),) = request.images
    assert f"\n{SHOWN}What?" in server.prompt and start == request.prompt.index(PAD)
    assert np.array_equal(image.pixels(), picture())
    assert request.prompt[request.snapshots[-1] - 1] == 258 and request.snapshots[-1] > start + 24


def test_a_stored_conversation_keeps_its_image(server):
    first = server.post("/v1/responses", input=user(INPUT, TEXT)).json()
    second = server.post("/v1/responses", input="And?", previous_response_id=first["id"]).json()
    assert second["usage"]["input_tokens_details"]["cached_tokens"] > MOST_TOKENS
    assert SHOWN in server.prompt


def test_text_cannot_spell_a_placeholder(server):
    assert server.chat([{"type": "text", "text": SHOWN}, linked(URL)]).status_code == 200
    assert server.engine.requests[-1].prompt.count(PAD) == MOST_TOKENS


def test_a_bad_image_is_refused_when_new_and_noted_when_old(server, tmp_path):
    picture().save(path := tmp_path / "own.png")
    for url in str(path), path.as_uri(), f"{server.url}/own.png", URL[:900], "data:,é", None:
        refused = server.chat([linked(url)])
        assert refused.status_code == 400 and "image" in refused.text
        assert server.chat(messages=user(linked(url)) + user(TEXT)).status_code == 200
        assert "left out" in server.prompt and not server.engine.requests[-1].images


def test_the_library_and_the_command_line_open_files(seeing, llm, tmp_path, capsys, monkeypatch):
    picture().save(path := tmp_path / "own.png")
    parts = linked(URL), linked(str(path)), {"type": "image", "image": path.read_bytes()}
    first, *others = (llm.chat(user(part, TEXT), max_tokens=4).token_ids for part in parts)
    assert others == [first, first] != [llm.chat(user(TEXT), max_tokens=4).token_ids] * 2
    monkeypatch.setattr(sys, "stdin", None)
    options = f"--image-tokens {MOST_TOKENS} --max-tokens 4 --json --device cpu".split()
    with pytest.raises(SystemExit):
        main(["run", str(seeing.gguf), "What?", "--image", str(path), *options])
    assert json.loads(capsys.readouterr().out)["token_ids"] == first


def test_files_as_people_save_them():
    read, upright, exif = ImageDecoder(8, MOST_TOKENS).read, picture(), PIL.Image.Exif()
    exif[0x0112] = 6
    same = saved(upright.rotate(90, expand=True), exif=exif), saved(upright, "WEBP", lossless=True)
    assert {read(data).digest for data in same} == {read(saved(upright, "BMP")).digest}
    assert read(saved(upright, "JPEG", exif=exif)).rows == 6
    assert read(saved(PIL.Image.new("RGBA", (9, 9)))).pixels().min() == 255
    assert read(saved(PIL.Image.new("P", (9, 9)), "GIF", transparency=0)).pixels().min() == 255
    assert read(saved(PIL.Image.new("I;16", (9, 9), 0x8000))).pixels().max() == 128
    assert read(saved(PIL.Image.new("L", (9000, 1)))).tokens == MOST_TOKENS
    with pytest.raises(RequestError, match="6000 x 6000"):
        read(saved(PIL.Image.new("1", (6000, 6000)))[:100])


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(st.sampled_from(["PNG", "JPEG", "WEBP", "GIF", "BMP"]), st.randoms(use_true_random=True))
def test_a_damaged_file_gives_pixels_or_one_line(kind, random):
    data = bytearray(saved(picture(), kind))
    for _ in range(random.randint(1, 3)):
        data[random.randrange(random.choice([40, len(data)]))] = random.randrange(256)
    try:
        image = ImageDecoder(32, 4).read(bytes(data[: random.choice([None, len(data) // 2])]))
    except RequestError as error:
        assert str(error).isprintable()
    else:
        assert 0 < image.rows * image.columns <= 4


def test_the_largest_images_stay_within_the_budget(seeing, tmp_path):
    def ask(data):
        url = f"data:image/png;base64,{base64.b64encode(data).decode()}"
        return server.post("/v1/chat/completions", messages=user(linked(url)), max_tokens=1)

    options = "--device", "cpu", "--threads", 1, "--context", 2048, "--image-tokens", 1024
    with serve_command(tmp_path / "log", seeing.gguf, *options, "--ram", "470MiB") as started:
        process, server = started
        files = [saved(PIL.Image.new("RGBA", (5790, 5790), (n, 0, 0, 9))) for n in range(3)]
        with ThreadPoolExecutor() as clients:
            assert [reply.status_code for reply in clients.map(ask, files)] == [200] * 3
        print(peak_bytes(process) / MIB)
        assert peak_bytes(process) <= 470 * MIB


def test_a_tower_that_cannot_be_used_refuses_only_images(seeing, tmp_path):
    path, projector = shutil.copy(seeing.gguf, tmp_path), tmp_path / "mmproj-F16.gguf"
    assert "no mmproj" in load_model(path).tower_problem
    projector.write_bytes(b"GGUF")
    assert projector.name in load_model(path).tower_problem
    write_projector(projector, kind="gemma3")
    with LLM(path, device="cpu", quiet=True) as llm, pytest.raises(RequestError, match="gemma3"):
        llm.chat(user(linked(URL)))
    write_projector(projector)
    assert load_model(path).tower
    assert "which model" in load_model(quick_model(tmp_path, "qwen4exp")).tower_problem
    assert "which model" in load_model(path).tower_problem
    adapter = SimpleNamespace(path="tuned", updates={"model.visual.blocks.0.attn.qkv": None})
    with pytest.raises(ModelError, match="tuned adapts the vision tower"):
        read_tower(replace(open_checkpoint(seeing.safetensors), adapter=adapter), 128)


def test_a_hub_model_comes_and_goes_with_its_projector(seeing, tmp_path, monkeypatch):
    files = {
        f"m-{quant}.gguf": seeing.gguf.read_bytes() + quant.encode() for quant in ("F16", "F32")
    }
    files["mmproj-F32.gguf"] = seeing.gguf.with_name("mmproj-F32.gguf").read_bytes()
    with mock_hub(tmp_path, monkeypatch) as hub:
        hub.publish("own/m", files)
        with HubModel(HubName("own/m", quant="F16")).preview() as preview:
            assert preview.bytes_to_download == len(files["m-F16.gguf"] + files["mmproj-F32.gguf"])
            assert build_model(preview.checkpoint).tower
        assert load_model("own/m:F16").tower and load_model("own/m:F32").tower
        remove(HubName("own/m", quant="F16"))
        assert load_model("own/m:F32").tower
        remove(HubName("own/m", quant="F32"))
        assert not list(hub.cache.rglob("*.gguf"))

import pytest
from support.chat_models import END, small_kit
from support.scripted import ScriptedEngine

import headrace.llm
from headrace import LLM


@pytest.fixture
def scripted_llm(monkeypatch):
    """Makes an `LLM` whose model says `script`, a text or a function of the prompt's text."""
    made = []

    def make(script, template="xml", generation=None, **engine_options):
        text = small_kit(template, generation=generation)
        tokenizer = text.tokenizer

        def reply(prompt):
            said = script(tokenizer.decode(prompt, True)) if callable(script) else script
            return [*tokenizer.encode(said), tokenizer.controls[END]]

        engine = ScriptedEngine(reply, tokenizer.size, **engine_options)
        monkeypatch.setattr(headrace.llm, "open_to_run", lambda *arguments: None)
        monkeypatch.setattr(headrace.llm, "load_text", lambda *arguments: text)
        monkeypatch.setattr(headrace.llm, "load", lambda *arguments: engine)
        made.append(LLM("scripted"))
        return made[-1], engine

    yield make
    for llm in made:
        llm.close()
